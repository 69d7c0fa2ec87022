/* Hides the stubs from those who look at addresses: dladdr, by which programs find their libraries,
 * backtrace, and the fault library. */
#include "calls.h"

#include <dlfcn.h>

#define SPARE_FRAMES 40
#define MOST_FRAMES_ON_STACK 256

__attribute__((visibility("default"))) uintptr_t bpfsee_real_address(uintptr_t address)
{
    if (address - (uintptr_t)site_frame < STUB_BYTES)
        return 0;
    const struct function *function = function_behind(address);
    const struct site *site = site_behind(address);
    return function ? function->target : site ? site->returns_to : address;
}

/* The loader can't name the function, since its symbol now holds the address of a stub. */
static const struct function *function_around(uintptr_t address)
{
    const struct module *module = module_at(address);
    const struct function *found = NULL;
    for (const struct library *library = libraries; library < libraries + library_count; library++) {
        const struct function *each = &functions[library->first_function];
        for (unsigned left = module && library->module == module ? library->function_count : 0; left;
             left--, each++) {
            const Elf64_Sym *symbol = &library->symbols[each->symbol];
            bool holds = address == each->target || address - each->target < symbol->st_size;
            if (holds && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC &&
                (!found || each->target > found->target))
                found = each;
        }
    }
    return found;
}

static enum handling on_dladdr(struct call *call)
{
    long given = call->arguments[0];
    uintptr_t address = bpfsee_real_address(given);
    call->arguments[0] = address;
    call->result = call_original(call);
    call->arguments[0] = given;

    Dl_info *info = (Dl_info *)call->arguments[1];
    const struct function *function = (int)call->result ? function_around(address) : NULL;
    if (function && function->target >= (uintptr_t)info->dli_saddr) {
        info->dli_sname = name_of(function);
        info->dli_saddr = (void *)(function_behind(given) ? (uintptr_t)given : function->target);
        if (call->patch->detail && (int)call->arguments[3] == RTLD_DL_SYMENT)
            *(const Elf64_Sym **)call->arguments[2] =
                &libraries[function->library].symbols[function->symbol];
    }
    return RETURN;
}

static enum handling on_backtrace(struct call *call)
{
    long given[] = {call->arguments[0], call->arguments[1]};
    int wanted = given[1], kept = 0;
    bool has_room = wanted > 0 && wanted <= MOST_FRAMES_ON_STACK;
    uintptr_t room[has_room ? wanted + SPARE_FRAMES : 1], *theirs = (uintptr_t *)given[0];
    const uintptr_t *frames = has_room ? room : theirs;
    call->arguments[0] = (long)frames;
    call->arguments[1] = has_room ? wanted + SPARE_FRAMES : wanted;
    int count = call_original(call);
    memcpy(call->arguments, given, sizeof given);
    for (int index = 0; index < count && kept < wanted; index++) {
        const struct module *module = module_at(frames[index]);
        if (!module || !module->is_ours)
            theirs[kept++] = frames[index];
    }
    call->result = kept;
    return RETURN;
}

void hide_stubs_from(struct module *module)
{
    static const struct hook hooks[] = {
        {"dladdr", on_dladdr, false},
        {"dladdr1", on_dladdr, true},
        {"backtrace", on_backtrace, 0},
    };
    if (module->is_libc || after(base_name(module->map->l_name), "libdl."))
        hook_functions(module, hooks, COUNT(hooks));
}
