/* Finds the function that a wrapper hides.
 *
 * dlsym(RTLD_NEXT) would too, but it takes a lock, may allocate, wipes a pending dlerror, and would
 * fill a trace with the shim's calls. So this reads the loader's tables, which is safe anywhere. */
#include "shim.h"

#include <dlfcn.h>

#define HIDDEN_VERSION 0x8000

const struct link_map *own_module(void)
{
    const struct link_map *module = _r_debug.r_map;
    while (module && module->l_ld != _DYNAMIC)
        module = module->l_next;
    return module;
}

const struct link_map *module_at(void *address)
{
    struct { uint64_t flags; void *start, *end; struct link_map *module; uint64_t rest[12]; } found;
    extern int find_object(void *, void *) __asm__("_dl_find_object"); /* see find_object.c */
    return find_object(address, &found) == 0 ? found.module : NULL;
}

/* The loader makes these addresses absolute, unless the section is read-only. */
const void *table(const struct link_map *module, Elf64_Sxword tag)
{
    for (const Elf64_Dyn *entry = module->l_ld; entry->d_tag; entry++)
        if (entry->d_tag == tag)
            return (void *)(entry->d_un.d_ptr +
                            (entry->d_un.d_ptr < module->l_addr ? module->l_addr : 0));
    return NULL;
}

/* Without a `version`, the default one is wanted. Another library's stand-in has none. */
static bool has_version(const struct link_map *module, uint32_t index, const char *version)
{
    const uint16_t *versions = table(module, DT_VERSYM);
    unsigned number = versions ? versions[index] & ~HIDDEN_VERSION : VER_NDX_GLOBAL;
    if (!version || number <= VER_NDX_GLOBAL)
        return !versions || !(versions[index] & HIDDEN_VERSION);
    const Elf64_Verdef *definition = table(module, DT_VERDEF);
    while (definition && definition->vd_ndx != number)
        definition = definition->vd_next ? (void *)definition + definition->vd_next : NULL;
    const Elf64_Verdaux *name = definition ? (void *)definition + definition->vd_aux : NULL;
    return name && same((const char *)table(module, DT_STRTAB) + name->vda_name, version);
}

static void *definition(const struct link_map *module, uint32_t index, const struct symbol *wanted)
{
    const Elf64_Sym *symbol = (const Elf64_Sym *)table(module, DT_SYMTAB) + index;
    if (symbol->st_shndx == SHN_UNDEF ||
        !same((const char *)table(module, DT_STRTAB) + symbol->st_name, wanted->name) ||
        !has_version(module, index, wanted->version))
        return NULL;
    void *address = (void *)(module->l_addr + symbol->st_value);
    int type = ELF64_ST_TYPE(symbol->st_info);
    if (type == STT_GNU_IFUNC)
        address = RESOLVE_IFUNC(address);
    return type == STT_GNU_IFUNC || type == STT_FUNC ? REAL(address) : NULL;
}

void *find_in(const struct link_map *module, const struct symbol *wanted)
{
    uint32_t hash = 5381;
    for (const unsigned char *at = (const unsigned char *)wanted->name; *at; at++)
        hash = hash * 33 + *at;
    const uint32_t *header = table(module, DT_GNU_HASH);
    void *found = NULL;
    if (!header) { /* an old-style table, which at least says how many symbols there are */
        header = table(module, DT_HASH);
        for (uint32_t index = 0; header && index < header[1] && !found; index++)
            found = definition(module, index, wanted);
        return found;
    }
    uint32_t bucket_count = header[0], first_hashed = header[1], bloom_words = header[2];
    const uint32_t *buckets = header + 4 + 2 * bloom_words, *chain = buckets + bucket_count;
    for (uint32_t index = bucket_count ? buckets[hash % bucket_count] : 0; index; index++) {
        uint32_t link = chain[index - first_hashed];
        if (((link | 1) == (hash | 1) && (found = definition(module, index, wanted))) || link & 1)
            break;
    }
    return found;
}

/* Returns the first libc in the list of modules that `member` belongs to. */
const struct link_map *libc_beside(const struct link_map *member)
{
    while (member->l_prev)
        member = member->l_prev;
    while (member && !find_in(member, &(struct symbol){.name = "gnu_get_libc_version"}))
        member = member->l_next;
    return member;
}

static long absent(void) { return fail_with(ENOSYS); }

void *resolve(struct symbol *symbol)
{
    for (const struct link_map *module = own_module(); module && (module = module->l_next);) {
        void *address = find_in(module, symbol);
        if (address)
            return symbol->address = address;
    }
    return absent;
}
