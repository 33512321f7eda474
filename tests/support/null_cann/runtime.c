// The functions of CANN's runtime that must do more than succeed. Device memory is host memory.
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NO_CONTEXT = 107002, STREAM_IS_CAPTURED = 107027 };
enum { CARDS = 2, ALIGNMENT = 512, DEVICE_TO_DEVICE = 3 };

// device.py shares these two.
int null_cann_waits;      // how often the host has waited for the device
int null_cann_keeps_out;  // while set, device memory stays as it is: Python will fill in the results

static __thread int card = -1;
static int capturing;

// Cards

int aclrtGetDeviceCount(uint32_t* count) { return *count = CARDS, OK; }
int aclrtSetDevice(int index) { return card = index, OK; }
int aclrtGetDevice(int* index) { return card < 0 ? (*index = 0, NO_CONTEXT) : (*index = card, OK); }
int aclrtGetCurrentContext(intptr_t* context) { return *context = card + 2, OK; }
int aclrtSetCurrentContext(intptr_t context) { return card = context - 2, OK; }
int aclGetDeviceCapability(uint32_t index, int kind, int64_t* cores) { return *cores = 24, OK; }
const char* aclrtGetSocName(void) { return getenv("NULL_CANN_SOC") ?: "Ascend910B3"; }

// Versions, options and messages

int aclsysGetVersionStr(const char* package, char* version) { return strcpy(version, "9.0.0"), OK; }
int aclsysGetCANNVersion(int package, char* version) { return aclsysGetVersionStr(NULL, version); }
size_t aclGetCompileoptSize(void) { return sizeof "disable"; }
int aclGetCompileopt(int option, char* value, size_t size) { return strcpy(value, "disable"), OK; }
const char* aclGetRecentErrMsg(void) { return ""; }
int vsnprintf_s(char* text, size_t size, size_t most, const char* format, va_list values) {
  return vsnprintf(text, size, format, values);
}

// Memory

int aclrtMalloc(void** memory, size_t size) { return posix_memalign(memory, ALIGNMENT, size); }
int aclrtMallocAlign32(void** memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtMallocHost(void** memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtMallocHostWithCfg(void** memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtFree(void* memory) { return free(memory), OK; }
int aclrtGetMemInfo(int kind, size_t* unused, size_t* total) { return *unused = *total = 64ul << 30, OK; }

int aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t size, int kind) {
  if (!null_cann_keeps_out || kind != DEVICE_TO_DEVICE) memmove(target, source, size);
  return OK;
}
int aclrtMemcpy(void* target, size_t room, const void* source, size_t size, int kind) {
  return aclrtMemcpyAsync(target, room, source, size, kind);
}
int aclrtMemcpyAsyncWithCondition(void* target, size_t room, const void* source, size_t size, int kind) {
  return aclrtMemcpyAsync(target, room, source, size, kind);
}

// Streams and events, whose work is always done

static int new_handle(void** handle) { return *handle = malloc(1), OK; }
int aclrtCreateStream(void** stream) { return new_handle(stream); }
int aclrtCreateStreamWithConfig(void** stream) { return new_handle(stream); }
int aclrtCreateEvent(void** event) { return new_handle(event); }
int aclrtCreateEventWithFlag(void** event) { return new_handle(event); }
int aclrtCreateEventExWithFlag(void** event) { return new_handle(event); }
int aclrtQueryEventStatus(void* event, int* recorded) { return *recorded = 1, OK; }
int aclrtQueryEventWaitStatus(void* event, int* waiting) { return *waiting = 0, OK; }
int aclrtStreamQuery(void* stream, int* busy) { return *busy = 0, OK; }

static int host_waits(void) { return ++null_cann_waits, capturing ? STREAM_IS_CAPTURED : OK; }
int aclrtSynchronizeStream(void) { return host_waits(); }
int aclrtSynchronizeStreamWithTimeout(void) { return host_waits(); }
int aclrtSynchronizeDevice(void) { return host_waits(); }
int aclrtSynchronizeDeviceWithTimeout(void) { return host_waits(); }
int aclrtSynchronizeEvent(void) { return host_waits(); }

// Capture

static void* captured;

int aclmdlRICaptureBegin(void) { return capturing = 1, new_handle(&captured); }
int aclmdlRICaptureEnd(void* stream, void** graph) { return capturing = 0, *graph = captured, OK; }
int aclmdlRICaptureTaskGrpEnd(void* stream, void** group) { return new_handle(group); }
int aclmdlRICaptureGetInfo(void* stream, int* status, void** graph) {
  if (graph) *graph = captured;
  return *status = capturing, OK;
}
