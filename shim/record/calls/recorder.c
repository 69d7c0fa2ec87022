/* Ties the recorder of calls to the library that follows the process. */
#include "calls.h"

static void start(void)
{
    if (!prepare_stubs())
        lose(LOSS_HOOK);
    find_clock();
    start_quick_sites();
    start_plain_way();
}

static void module_added(struct module *module)
{
    hide_stubs_from(module);
    trace_library(module);
    /* Slots that are bound already still hold the real addresses. */
    for (const struct library *each = libraries; each < libraries + library_count; each++) {
        if (each->module && each->module != module)
            redirect_slots(module, each);
        for (unsigned index = 0; each->module == module && index < module_count; index++)
            if (modules[index].map)
                redirect_slots(&modules[index], each);
    }
}

static void module_removed(struct module *module)
{
    if (plan->callers == CALLERS_DIRECT) /* Another file may come to the same addresses. */
        forget_sites(module);
    forget_library(module);
}

const struct recorder recorder = {
    .start = start,
    .module_added = module_added,
    .module_removed = module_removed,
};
