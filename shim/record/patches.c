/* Sends a function's calls to a handler, by changing its first instructions.
 *
 * That catches every call: libc's own, those of a program to its own allocator, and those that
 * RTLD_DEEPBIND or dlmopen would send round a preloaded function. Addresses stay as they were. */
#include "record.h"

#include <sys/mman.h>
#include <unwind.h>

#define MAX_PATCHES 256 /* in one module */
#define PATCH_BYTES (MAX_PATCHES * sizeof(struct patch))
#define SEARCH_STEP (1ul << 20)

/* The arena lies just below the first libraries, and leaves no room near them. */
static struct patch reserve[16][MAX_PATCHES] PAGE_ALIGNED;
static unsigned reserve_used;

static bool is_near(const struct module *module, uintptr_t address)
{
    return address + JUMP_REACH > module->end && address < module->start + JUMP_REACH;
}

/* Returns memory that a short jump can reach from the module. */
static struct patch *map_near(const struct module *module)
{
    for (unsigned index = 0; index < COUNT(reserve) && is_near(module, (uintptr_t)reserve); index++)
        if (!(reserve_used >> index & 1)) {
            reserve_used |= 1u << index;
            return reserve[index];
        }
    uintptr_t below = module->start & -SEARCH_STEP;
    for (uintptr_t distance = 0; distance < JUMP_REACH; distance += distance + SEARCH_STEP) {
        /* First the kernel chooses. What lies above a program belongs to its heap. */
        uintptr_t wish = distance && below > distance ? below - distance : 0;
        long got = KERNEL(mmap, wish, PATCH_BYTES, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (got < 0)
            return NULL;
        if (is_near(module, got))
            return (struct patch *)got;
        KERNEL(munmap, got, PATCH_BYTES);
    }
    return NULL;
}

static bool protect_code(const struct module *module, int extra)
{
    bool has_worked = true;
    for (unsigned index = 0; index < module->segment_count; index++) {
        const Elf64_Phdr *segment = &module->segments[index];
        uintptr_t start = module->bias + segment->p_vaddr, page = start & -PAGE_BYTES;
        if (segment->p_type == PT_LOAD && (segment->p_flags & (PF_X | PF_W)) == PF_X)
            has_worked &= KERNEL(mprotect, page, start - page + segment->p_memsz,
                                 PROT_READ | PROT_EXEC | extra) == 0;
    }
    return has_worked;
}

/* A function that is patched already, under another name, counts as a success. */
bool patch_function(struct module *module, const Elf64_Sym *symbol, handler *handle,
                    uintptr_t detail, bool is_lean)
{
    uintptr_t address = module->bias + symbol->st_value;
    for (unsigned index = 0; index < module->patch_count; index++)
        if (module->patches[index].address == address)
            return true;
    module->patches = module->patches ?: map_near(module);
    if (!module->patches || module->patch_count == MAX_PATCHES || module_at(address) != module)
        return false;
    if (!module->is_writable) {
        /* The patches are executable from the first, since the loader may call one at any time. */
        int everything = PROT_READ | PROT_WRITE | PROT_EXEC;
        module->is_writable = KERNEL(mprotect, module->patches, PATCH_BYTES, everything) == 0 &&
                              protect_code(module, PROT_WRITE);
    }
    struct patch *patch = &module->patches[module->patch_count];
    if (!module->is_writable)
        return false;
    *patch = (struct patch){.handle = handle, .address = address, .detail = detail};
    if (!detour(patch, symbol->st_size, is_lean))
        return false;
    module->patch_count++;
    return true;
}

/* Functions that the module lacks are passed over. */
void hook_functions(struct module *module, const struct hook *hooks, unsigned count)
{
    for (const struct hook *hook = hooks; hook < hooks + count; hook++) {
        const Elf64_Sym *symbol = exported_function(module, hook->name);
        if (symbol && !patch_function(module, symbol, hook->handle, hook->detail, false))
            lose(LOSS_HOOK);
    }
}

/* The personality routine of entry.S. It only watches. */
_Unwind_Reason_Code on_unwinding(int version, _Unwind_Action actions)
{
    (void)version;
    if (actions & _UA_CLEANUP_PHASE && recorder.unwound)
        recorder.unwound();
    return _URC_CONTINUE_UNWIND;
}

void finish_patches(struct module *module)
{
    if (module->is_writable) {
        protect_code(module, 0);
        KERNEL(mprotect, module->patches, PATCH_BYTES, PROT_READ | PROT_EXEC);
        module->is_writable = false;
    }
}

void drop_patches(struct module *module)
{
    size_t index = ((uintptr_t)module->patches - (uintptr_t)reserve) / PATCH_BYTES;
    if (index < COUNT(reserve))
        reserve_used &= ~(1u << index);
    else if (module->patches)
        KERNEL(munmap, module->patches, PATCH_BYTES);
}
