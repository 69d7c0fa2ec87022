"""All that bpfsee knows of x86-64 machine code: where probes can sit, and what they then see."""
