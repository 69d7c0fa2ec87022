/* Tells which inode the kernel would put a file's uprobes on. stat can't: two containers see one
 * file of their image through two overlay mounts, and two btrfs snapshots share inode numbers. */

#include "common.h"

struct inode_query {
    u64 address; /* at which bpfsee has mapped the file */
    u64 inode;
};

BPF_F_TABLE("array", int, struct inode_query, inode_query, 1, BPF_F_MMAPABLE);

static __always_inline struct inode_query *get_inode_query(void)
{
    int first = 0;
    return inode_query.lookup(&first);
}

int note_inode(void *task)
{
    void *mapping = callback_context();
    void *file = kernel_field(void *, mapping, vm_area_struct__vm_file);
    struct inode_query *query = get_inode_query();
    if (query)
        query->inode = kernel_field(u64, file, file__f_inode);
    return 0;
}

/* Run by bpfsee itself. */
int learn_inode(void *ctx)
{
    struct inode_query *query = get_inode_query();
    if (query)
        bpf_find_vma(bpf_get_current_task_btf(), query->address, CALLBACK(note_inode), NULL, 0);
    return 0;
}
