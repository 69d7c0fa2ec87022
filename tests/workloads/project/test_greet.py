import ctypes


def test_name_length():
    for _ in range(3):
        assert ctypes.CDLL("./libgreet.so").name_length(b"world") == 5
