"""`bpfsee heap`: what a process's memory holds now, told from the memory alone."""
