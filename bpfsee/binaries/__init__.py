"""What files on disk say: ELF, probe sites, unwind rules and symbols."""
