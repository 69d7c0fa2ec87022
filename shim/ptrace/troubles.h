/* What ptrace or the filter keeps from working as it should. */
enum trouble {
    LET_GO_FOR_DEBUGGER, /* The thread is no longer followed, so that another tracer can have it. */
    LET_GO_FOR_RIGHTS,   /* The same, so that a setuid program gets its rights. */
    DEBUGGER_REFUSED,    /* These two happen instead when a filter rules out letting go. */
    RIGHTS_REFUSED,
    FILTER_SHARED /* Other threads got the program's own filter, which hides what it refuses. */
};
