/* BCC includes this. The compiler is given PAGE_SIZE. */
