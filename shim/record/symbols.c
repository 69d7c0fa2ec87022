/* Reads a module's table of dynamic symbols. dlsym would take a lock, and may allocate. */
#include "record.h"

#define HIDDEN_VERSION 0x8000

/* The loader makes these addresses absolute, unless the section is read-only. */
const void *dynamic_table(const struct module *module, Elf64_Sxword tag)
{
    for (const Elf64_Dyn *entry = module->dynamic; entry->d_tag; entry++)
        if (entry->d_tag == tag) {
            uintptr_t address = entry->d_un.d_ptr;
            return (void *)(address < module->bias ? address + module->bias : address);
        }
    return NULL;
}

uint32_t hash_of_name(const char *name)
{
    uint32_t hash = 5381;
    while (*name)
        hash = hash * 33 + (unsigned char)*name++;
    return hash;
}

static const Elf64_Sym *if_named(const struct module *module, uint32_t index, const char *name)
{
    const Elf64_Sym *symbol = (const Elf64_Sym *)dynamic_table(module, DT_SYMTAB) + index;
    const uint16_t *versions = dynamic_table(module, DT_VERSYM);
    bool is_default = !versions || !(versions[index] & HIDDEN_VERSION);
    bool is_function = symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
    const char *names = dynamic_table(module, DT_STRTAB);
    return is_default && is_function && same(names + symbol->st_name, name) ? symbol : NULL;
}

/* Returns its default version. */
const Elf64_Sym *exported_function(const struct module *module, const char *name)
{
    const uint32_t *header = dynamic_table(module, DT_GNU_HASH);
    const Elf64_Sym *found = NULL;
    if (!header) { /* An old-style table at least says how many symbols there are. */
        header = dynamic_table(module, DT_HASH);
        for (uint32_t index = 0; header && index < header[1] && !found; index++)
            found = if_named(module, index, name);
        return found;
    }
    uint32_t hash = hash_of_name(name), bucket_count = header[0], first_hashed = header[1];
    const uint32_t *buckets = header + 4 + 2 * header[2], *chain = buckets + bucket_count;
    for (uint32_t index = bucket_count ? buckets[hash % bucket_count] : 0; index; index++) {
        uint32_t link = chain[index - first_hashed];
        if (((link | 1) == (hash | 1) && (found = if_named(module, index, name))) || link & 1)
            break;
    }
    return found;
}
