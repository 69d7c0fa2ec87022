/* Finds the function that a wrapper hides.
 *
 * dlsym(RTLD_NEXT) would too, but it takes a lock, may allocate, wipes a pending dlerror, and would
 * fill a trace with the shim's calls. So this reads the loader's tables, which is safe anywhere. */
#include "shim.h"

#include <link.h>

#define HIDDEN_VERSION 0x8000

const struct link_map *own_module(void)
{
    const struct link_map *module = _r_debug.r_map;
    while (module && module->l_ld != _DYNAMIC)
        module = module->l_next;
    return module;
}

/* The loader makes these addresses absolute, unless the section is read-only. */
static const void *table(const struct link_map *module, Elf64_Sxword tag)
{
    for (const Elf64_Dyn *entry = module->l_ld; entry->d_tag; entry++)
        if (entry->d_tag == tag)
            return (void *)(entry->d_un.d_ptr +
                            (entry->d_un.d_ptr < module->l_addr ? module->l_addr : 0));
    return NULL;
}

static void *definition(const struct link_map *module, uint32_t index, const char *name)
{
    const Elf64_Sym *symbol = (const Elf64_Sym *)table(module, DT_SYMTAB) + index;
    const uint16_t *versions = table(module, DT_VERSYM);
    if (symbol->st_shndx == SHN_UNDEF || (versions && versions[index] & HIDDEN_VERSION) ||
        !same((const char *)table(module, DT_STRTAB) + symbol->st_name, name))
        return NULL;
    void *address = (void *)(module->l_addr + symbol->st_value);
    int type = ELF64_ST_TYPE(symbol->st_info);
    return type == STT_GNU_IFUNC ? ((void *(*)(void))address)() : type == STT_FUNC ? address : NULL;
}

static void *find_in(const struct link_map *module, const char *name, uint32_t hash)
{
    const uint32_t *header = table(module, DT_GNU_HASH);
    void *found = NULL;
    if (!header) { /* an old-style table, which at least says how many symbols there are */
        header = table(module, DT_HASH);
        for (uint32_t index = 0; header && index < header[1] && !found; index++)
            found = definition(module, index, name);
        return found;
    }
    uint32_t bucket_count = header[0], first_hashed = header[1], bloom_words = header[2];
    const uint32_t *buckets = header + 4 + 2 * bloom_words, *chain = buckets + bucket_count;
    for (uint32_t index = bucket_count ? buckets[hash % bucket_count] : 0; index; index++) {
        uint32_t link = chain[index - first_hashed];
        if (((link | 1) == (hash | 1) && (found = definition(module, index, name))) || link & 1)
            break;
    }
    return found;
}

static long absent(void) { return fail_with(ENOSYS); }

void *resolve(struct symbol *symbol)
{
    uint32_t hash = 5381;
    for (const unsigned char *at = (const unsigned char *)symbol->name; *at; at++)
        hash = hash * 33 + *at;
    for (const struct link_map *module = own_module(); module && (module = module->l_next);) {
        void *address = find_in(module, symbol->name, hash);
        if (address)
            return symbol->address = address;
    }
    return absent;
}
