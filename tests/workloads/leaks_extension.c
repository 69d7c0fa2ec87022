/* For Python's ctypes.PyDLL. It declares the little of Python that it uses. */

void *PyBytes_FromString(const char *text);
void *PyList_New(long length);
void Py_IncRef(void *object);
void Py_DecRef(void *object);

void clean(void *argument) { Py_DecRef(PyBytes_FromString("some text")); }

void lose_new_object(void *argument) { PyBytes_FromString("some text"); }

void lose_list(void *argument) { PyList_New(0); }

void keep_argument(void *argument) { Py_IncRef(argument); }
