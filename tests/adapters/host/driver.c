// Stands in for libcuda.so.1. As on a GPU, a copy happens only once its stream is waited for.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define STREAM ((void*)77)
#define CONTEXT ((void*)88)
enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, MOST = 256 };

static struct { char* to; const char* from; size_t size; } queue[MOST];
static struct { char* start; size_t size; } pinned[MOST];
static int queued, allocations;
static __thread int depth;
int64_t copies_in, copies_out, bytes_out;  // The test reads these.

static int is_pinned(const char* start, size_t size) {
  for (int i = 0; i < allocations; i++)
    if (start >= pinned[i].start && start + size <= pinned[i].start + pinned[i].size) return 1;
  return 0;
}

static int init(unsigned flags) { return 0; }
static int get_context(void* stream, void** context) {
  *context = CONTEXT;
  return stream == STREAM ? 0 : INVALID_VALUE;
}
static int push(void* context) { return context == CONTEXT && !depth++ ? 0 : INVALID_CONTEXT; }
static int pop(void** context) { *context = CONTEXT; depth--; return 0; }

static int allocate(void** start, size_t size, unsigned flags) {
  *start = pinned[allocations].start = memset(malloc(size), 0xAB, size);
  pinned[allocations++].size = size;
  return depth ? 0 : INVALID_CONTEXT;
}

static int release(void* start) {
  for (int i = 0; i < allocations; i++)
    if (pinned[i].start == start && pinned[i].size && !queued) return pinned[i].size = 0;
  return INVALID_VALUE;
}

static int enqueue(char* to, const char* from, size_t size, void* stream, const char* host) {
  if (!depth || stream != STREAM || !is_pinned(host, size) || queued == MOST) return INVALID_VALUE;
  queue[queued].to = to, queue[queued].from = from, queue[queued++].size = size;
  return 0;
}
static int to_host(char* to, char* from, size_t size, void* stream) {
  copies_in++;
  return enqueue(to, from, size, stream, to);
}
static int to_device(char* to, char* from, size_t size, void* stream) {
  copies_out++, bytes_out += size;
  return enqueue(to, from, size, stream, from);
}

int finish(void* stream) {
  for (int i = 0; i < queued; i++) memcpy(queue[i].to, queue[i].from, queue[i].size);
  return queued = 0;
}

int cuGetProcAddress_v2(const char* name, void** function) {
  *function = !strcmp(name, "cuInit")              ? (void*)init
            : !strcmp(name, "cuStreamGetCtx")      ? (void*)get_context
            : !strcmp(name, "cuCtxPushCurrent")    ? (void*)push
            : !strcmp(name, "cuCtxPopCurrent")     ? (void*)pop
            : !strcmp(name, "cuMemHostAlloc")      ? (void*)allocate
            : !strcmp(name, "cuMemFreeHost")       ? (void*)release
            : !strcmp(name, "cuMemcpyDtoHAsync")   ? (void*)to_host
            : !strcmp(name, "cuMemcpyHtoDAsync")   ? (void*)to_device
            : !strcmp(name, "cuStreamSynchronize") ? (void*)finish
                                                   : 0;
  return 0;
}
