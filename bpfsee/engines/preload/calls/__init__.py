"""Library calls, as shim/record/calls/ counts them inside the process."""
