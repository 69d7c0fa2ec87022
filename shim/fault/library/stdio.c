/* The functions of stdio that can be failed as a whole: each fails as the real one does. */
#include "shim.h"

#include <fcntl.h>
#include <stdio_ext.h>

#define ERROR_FOR(id, ...) (watching(id) ? decide(&(struct call){id, CALLER, __VA_ARGS__}) : 0)

/* glibc's FILE is part of its ABI: the macros of <stdio.h> read these fields too. */
#define IS_FILE_STREAM 0x2000
static int fd_of(FILE *stream)
{
    return stream && stream->_flags & IS_FILE_STREAM ? stream->_fileno : -1;
}

static int fail_stream(FILE *stream, int error)
{
    if (stream)
        __atomic_fetch_or(&stream->_flags, _IO_ERR_SEEN, __ATOMIC_RELAXED);
    return fail_with(error);
}

static unsigned mode_traits(const char *mode)
{
    return mode && *mode != 'r' ? FOR_WRITING : 0;
}

#define FOPEN(name)                                                                         \
    WRAP(FILE *, name, const char *path, const char *mode)                                  \
    {                                                                                       \
        int error = ERROR_FOR(F_FOPEN, .fd = AT_FDCWD, .path = path ?: "",                  \
                              .traits = mode_traits(mode));                                 \
        if (error)                                                                          \
            return fail_with(error), NULL;                                                  \
        FILE *stream = NEXT(name)(path, mode);                                              \
        forget(fd_of(stream));                                                              \
        return stream;                                                                      \
    }
FOPEN(fopen)
FOPEN(fopen64)

/* A freopen that fails leaves its stream closed. Opening no file at all has that effect. */
#define FREOPEN(name)                                                                       \
    WRAP(FILE *, name, const char *path, const char *mode, FILE *stream)                    \
    {                                                                                       \
        int error = !path ? 0 : ERROR_FOR(F_FOPEN, .fd = AT_FDCWD, .path = path,            \
                                          .traits = mode_traits(mode));                     \
        forget(fd_of(stream));                                                              \
        stream = NEXT(name)(error ? "" : path, mode, stream);                               \
        return error ? fail_with(error), NULL : stream;                                     \
    }
FREOPEN(freopen)
FREOPEN(freopen64)

/* A hunt tries only failures that can happen: not on a stream in memory, nor with nothing to do. */
static unsigned stream_traits(FILE *stream, bool has_work)
{
    return (stream && fd_of(stream) < 0) || !has_work ? CANNOT_FAIL : 0;
}

#define FREAD(name, parameters, arguments)                                                   \
    WRAP(size_t, name, LIST parameters)                                                      \
    {                                                                                        \
        int error = size && count ? ERROR_FOR(F_FREAD, .fd = fd_of(stream),                  \
                                              .traits = stream_traits(stream, true)) : 0;    \
        return error ? fail_stream(stream, error), 0 : NEXT(name) arguments;                 \
    }
#define ITEMS size_t size, size_t count, FILE *stream
FREAD(fread, (void *data, ITEMS), (data, size, count, stream))
FREAD(fread_unlocked, (void *data, ITEMS), (data, size, count, stream))
FREAD(__fread_chk, (void *data, size_t room, ITEMS), (data, room, size, count, stream))
FREAD(__fread_unlocked_chk, (void *data, size_t room, ITEMS), (data, room, size, count, stream))

/* A write that fits the buffer really fails at the next flush, and a program may check only that.
 * So when a hunt fails such an fwrite, the flush fails too. */
static struct {
    int fd, error;
} full_disk;

static bool fits_buffer(FILE *stream, size_t size)
{
    if (!stream->_IO_buf_base)
        return size < BUFSIZ / 2;
    return size <= (size_t)(stream->_IO_buf_end - stream->_IO_write_ptr);
}

static int write_error(void *caller, FILE *stream, size_t size)
{
    struct call call = {F_FWRITE, caller, fd_of(stream), .traits = stream_traits(stream, true)};
    int error = decide(&call);
    if (error && call.aimed && fits_buffer(stream, size))
        full_disk.fd = call.fd, full_disk.error = error;
    return error;
}

#define FWRITE(name)                                                                          \
    WRAP(size_t, name, const void *data, ITEMS)                                               \
    {                                                                                         \
        int error = size && count && watching(F_FWRITE) ?                                     \
                        write_error(CALLER, stream, size * count) : 0;                        \
        return error ? fail_stream(stream, error), 0 : NEXT(name)(data, size, count, stream); \
    }
FWRITE(fwrite)
FWRITE(fwrite_unlocked)

/* As in glibc, a flush that fails drops what was buffered. */
static int flush_error(enum function function, void *caller, FILE *stream)
{
    int error = 0;
    if (watching(function)) {
        bool has_work = __fpending(stream ?: stdout);
        error = decide(&(struct call){function, caller, fd_of(stream ?: stdout),
                                      .traits = stream_traits(stream, has_work)});
    }
    stream = stream ?: stdout;
    if (full_disk.error && full_disk.fd == fd_of(stream))
        error = __atomic_exchange_n(&full_disk.error, 0, __ATOMIC_RELAXED) ?: error;
    if (error && __fwriting(stream))
        __fpurge(stream);
    return error;
}

#define FFLUSH(name)                                                                \
    WRAP(int, name, FILE *stream)                                                   \
    {                                                                               \
        int error = flush_error(F_FFLUSH, CALLER, stream);                          \
        return error ? fail_stream(stream ?: stdout, error) : NEXT(name)(stream);   \
    }
FFLUSH(fflush)
FFLUSH(fflush_unlocked)

WRAP(int, fclose, FILE *stream)
{
    int fd = fd_of(stream), error = stream ? flush_error(F_FCLOSE, CALLER, stream) : 0;
    int result = NEXT(fclose)(stream);
    forget(fd);
    return error ? fail_with(error) : result;
}
