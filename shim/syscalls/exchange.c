/* Takes the settings from bpfsee, and hands records back. They go through a file, because writing
 * to that never waits, even if bpfsee is stopped. */

#include <sys/socket.h>

#include "counting.h"

struct settings settings;
struct statistics statistics;
struct buffer sections[SECTIONS];

static struct role roles[ROLE_SLOTS];

void read_settings(void)
{
    if (pread(EXCHANGE_FD, &settings, sizeof settings, 0) != sizeof settings ||
        pread(EXCHANGE_FD, roles, sizeof roles, sizeof settings) != sizeof roles)
        exit(1);
}

struct role *role_of(u64 what)
{
    return &roles[role_slot_of(what)];
}

void put(enum section section, const void *record, size_t size)
{
    append_bytes(&sections[section], record, size);
}

void put_sized(enum section section, const void *head, size_t head_size, const void *rest,
               size_t size)
{
    u64 whole = head_size + size;
    put(section, &whole, sizeof whole);
    put(section, head, head_size);
    put(section, rest, size);
}

/* Sends the sections before `end`. */
void send_answer(enum section end)
{
    struct answer answer = {.statistics = statistics};
    answer.statistics.stops = stops_so_far();
    off_t place = sizeof settings + sizeof roles;
    for (enum section at = 0; at < end; at++) {
        struct buffer *section = &sections[at];
        for (size_t done = 0; done < section->size && !answer.error;) {
            ssize_t wrote = pwrite(EXCHANGE_FD, section->bytes + done, section->size - done, place);
            answer.error = wrote < 0 ? errno : 0;
            done += wrote;
            place += wrote;
        }
        answer.sizes[at] = section->size;
        if (at < SECTION_COUNTS || at >= SECTION_OPEN_CALLS)
            section->size = 0;
    }
    read_settings();
    send(CHANNEL_FD, &answer, sizeof answer, MSG_NOSIGNAL | MSG_DONTWAIT);
}
