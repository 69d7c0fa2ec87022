/* Growing buffers, and hash tables on top of them. */

#include "counting.h"

void append_bytes(struct buffer *buffer, const void *bytes, size_t size)
{
    if (buffer->size + size >= buffer->room)
        buffer->bytes = allocate(buffer->bytes, buffer->room = 2 * (buffer->size + size) + 1);
    if (bytes)
        memcpy(buffer->bytes + buffer->size, bytes, size);
    else
        memset(buffer->bytes + buffer->size, 0, size);
    buffer->size += size;
}

u64 hash_bytes(u64 seed, const void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += 8) {
        u64 word = 0;
        memcpy(&word, (const char *)bytes + at, size - at < 8 ? size - at : 8);
        seed = stir(seed, word);
    }
    return stir(seed, size);
}

static char *row_at(struct table *table, u32 number)
{
    return table->rows->bytes + (number - 1) * table->row_size;
}

static u32 *slot_of(struct table *table, const void *key)
{
    for (size_t at = hash_bytes(0, key, table->key_size);; at++) {
        u32 *slot = &table->slots[at & (table->slot_count - 1)];
        if (!*slot || !memcmp(row_at(table, *slot), key, table->key_size))
            return slot;
    }
}

static void grow(struct table *table)
{
    table->slot_count = table->slot_count ? 4 * table->slot_count : 256;
    table->slots = allocate(table->slots, table->slot_count * sizeof *table->slots);
    memset(table->slots, 0, table->slot_count * sizeof *table->slots);
    for (u32 number = 1; number <= table->row_count; number++)
        *slot_of(table, row_at(table, number)) = number;
}

/* A new row is all zeros after its key. */
void *find_row(struct table *table, const void *key, u64 most_rows)
{
    if (2 * table->row_count >= table->slot_count)
        grow(table);
    u32 *slot = slot_of(table, key);
    if (!*slot) {
        if (table->row_count >= most_rows)
            return NULL;
        append_bytes(table->rows, key, table->key_size);
        append_bytes(table->rows, NULL, table->row_size - table->key_size);
        *slot = ++table->row_count;
    }
    return row_at(table, *slot);
}
