/* Makes the table of blocks grow. */
#include "blocks.h"

_Atomic uint64_t *find_leaf(uintptr_t address, bool may_add)
{
    uint64_t number = address >> LEAF_SHIFT, fresh = 0;
    for (unsigned probe = 0; probe < COUNT(tables.leaves) && number < UINT32_MAX; probe++) {
        _Atomic uint64_t *place = &tables.leaves[(number + probe) % COUNT(tables.leaves)];
        uint64_t entry = READ(*place);
        if (!entry) {
            if (may_add && !fresh)
                fresh = reference_to(take_chunk(CHUNK_LEAF, number));
            if (!fresh)
                break;
            if (EXCHANGE(*place, entry, (number + 1) << 32 | fresh))
                return referent(fresh);
        }
        if (entry >> 32 == number + 1)
            return referent(entry);
    }
    return NULL;
}

/* Moves a word into a new node, unless it has changed meanwhile. Returns false without room. */
bool split_word(_Atomic uint64_t *slot, uint64_t word, unsigned level)
{
    _Atomic uint64_t *node = allocate(8 * (level ? TWIG_WORDS : NODE_WORDS));
    if (node) {
        PUBLISH(node[place_in_node(offset_of(word), level)], word);
        EXCHANGE(*slot, word, TAG_LINK | (uint64_t)reference_to(node) << SIZE_AT);
    }
    return node;
}
