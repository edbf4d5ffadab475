/* The network plugin interface of NCCL and RCCL, versions 6 to 12, as Keel implements it.
 *
 * This is Keel's own statement of that binary interface. Only layouts and values matter: build.rs generates the
 * Rust types from it, and src/abi/layout.rs pins their sizes and offsets.
 */
#ifndef KEEL_NCCL_NET_H
#define KEEL_NCCL_NET_H

#include <stddef.h>
#include <stdint.h>

#define NCCL_NET_HANDLE_MAXSIZE 128

/* Kinds of memory, and the bits of ptrSupport. */
#define NCCL_PTR_HOST 0x1
#define NCCL_PTR_CUDA 0x2
#define NCCL_PTR_DMABUF 0x4

/* Subsystems, for the logger. */
#define NCCL_INIT 0x1
#define NCCL_NET 0x10
#define NCCL_ALL (~0UL)

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6
} ncclResult_t;

typedef enum { NCCL_LOG_WARN = 2, NCCL_LOG_INFO = 3, NCCL_LOG_TRACE = 5 } ncclDebugLogLevel;

typedef void (*ncclDebugLogger_t)(ncclDebugLogLevel level, unsigned long subsystems, const char *file, int line,
                                  const char *format, ...);
typedef ncclResult_t (*ncclProfilerCallback_t)(void **event, int type, void *parent, int64_t plugin, void *data);

/* The callback's types, and the plugin id and data under which profilers know a request on a verbs queue pair. */
#define NCCL_PROFILER_START 0
#define NCCL_PROFILER_STOP 1
#define NCCL_PROFILER_VERBS_V1 0x10001
#define NCCL_PROFILER_QP 1

typedef struct {
  int device;
  uint64_t request;
  int opcode;
  int number;
  size_t length;
} ncclProfilerQp_t;

typedef struct {
  uint8_t kind;
  ncclProfilerQp_t qp;
} ncclProfilerNetIbDescr_v1_t;

/* Keel never looks inside these two. */
typedef struct ncclNetDeviceHandle ncclNetDeviceHandle_t;
typedef struct ncclNetAttr ncclNetAttr_t;

typedef struct {
  int trafficClass; /* -1: not set */
} ncclNetCommConfig_t;

typedef struct {
  int ndevs;
  int devs[4];
} ncclNetVDeviceProps_v9_t;

typedef struct {
  int ndevs;
  int devs[8];
} ncclNetVDeviceProps_v12_t;

/* Properties. Each version inserts or appends fields, so they are built from runs. */

#define KEEL_IDENTITY char *name; char *pciPath; uint64_t guid; int ptrSupport;
#define KEEL_CAPACITY int speed; int port; float latency; int maxComms; int maxRecvs;
#define KEEL_OFFLOAD int netDeviceType; int netDeviceVersion;
#define KEEL_SINCE_V9(members)                                                                                      \
  KEEL_IDENTITY int regIsGlobal; int forceFlush; KEEL_CAPACITY KEEL_OFFLOAD                                         \
  members vProps; size_t maxP2pBytes; size_t maxCollBytes;

typedef struct { KEEL_IDENTITY KEEL_CAPACITY } ncclNetProperties_v6_t;
typedef struct { KEEL_IDENTITY KEEL_CAPACITY KEEL_OFFLOAD } ncclNetProperties_v7_t;
typedef struct { KEEL_IDENTITY int regIsGlobal; KEEL_CAPACITY KEEL_OFFLOAD } ncclNetProperties_v8_t;
/* Also v10's. */
typedef struct { KEEL_SINCE_V9(ncclNetVDeviceProps_v9_t) } ncclNetProperties_v9_t;
typedef struct { KEEL_SINCE_V9(ncclNetVDeviceProps_v9_t) int maxMultiRequestSize; } ncclNetProperties_v11_t;
typedef struct {
  KEEL_SINCE_V9(ncclNetVDeviceProps_v12_t)
  int maxMultiRequestSize;
  int16_t railId;
  int16_t planeId;
} ncclNetProperties_v12_t;

/* Tables, from runs of slots in the same way. */

#define KEEL_SLOT(name, ...) ncclResult_t (*name)(__VA_ARGS__);

#define KEEL_DEVICES(properties) KEEL_SLOT(devices, int *count) KEEL_SLOT(getProperties, int dev, properties *out)
#define KEEL_LISTEN KEEL_SLOT(listen, int dev, void *handle, void **listener)
#define KEEL_ACCEPT KEEL_SLOT(accept, void *listener, void **comm, ncclNetDeviceHandle_t **offload)
#define KEEL_CONNECT_V7                                                                                             \
  KEEL_LISTEN KEEL_SLOT(connect, int dev, void *handle, void **comm, ncclNetDeviceHandle_t **offload) KEEL_ACCEPT
#define KEEL_MEMORY(length)                                                                                         \
  KEEL_SLOT(regMr, void *comm, void *data, length size, int type, void **memory)                                    \
  KEEL_SLOT(regMrDmaBuf, void *comm, void *data, size_t size, int type, uint64_t offset, int fd, void **memory)     \
  KEEL_SLOT(deregMr, void *comm, void *memory)
#define KEEL_POST(length)                                                                                           \
  KEEL_SLOT(isend, void *comm, void *data, length size, int tag, void *memory, void **request)                      \
  KEEL_SLOT(irecv, void *comm, int n, void **data, length *sizes, int *tags, void **memories, void **request)
#define KEEL_POST_PROFILED                                                                                          \
  KEEL_SLOT(isend, void *comm, void *data, size_t size, int tag, void *memory, void *event, void **request)         \
  KEEL_SLOT(irecv, void *comm, int n, void **data, size_t *sizes, int *tags, void **memories, void **events,        \
            void **request)
#define KEEL_FINISH                                                                                                 \
  KEEL_SLOT(iflush, void *comm, int n, void **data, int *sizes, void **memories, void **request)                    \
  KEEL_SLOT(test, void *request, int *done, int *sizes)                                                             \
  KEEL_SLOT(closeSend, void *comm) KEEL_SLOT(closeRecv, void *comm) KEEL_SLOT(closeListen, void *listener)
#define KEEL_OFFLOADED                                                                                              \
  KEEL_SLOT(getDeviceMr, void *comm, void *memory, void **on_device)                                                \
  KEEL_SLOT(irecvConsumed, void *comm, int n, void *request)
#define KEEL_FUSE(members) KEEL_SLOT(makeVDevice, int *dev, members *parts)

#define KEEL_TABLE_V7(properties, length, message_length)                                                           \
  const char *name;                                                                                                 \
  KEEL_SLOT(init, ncclDebugLogger_t logger)                                                                         \
  KEEL_DEVICES(properties) KEEL_CONNECT_V7 KEEL_MEMORY(length) KEEL_POST(message_length) KEEL_FINISH KEEL_OFFLOADED

#define KEEL_TABLE_V11(properties, members)                                                                         \
  const char *name;                                                                                                 \
  KEEL_SLOT(init, void **context, uint64_t communicator, ncclNetCommConfig_t *config, ncclDebugLogger_t logger,     \
            ncclProfilerCallback_t profiler)                                                                        \
  KEEL_DEVICES(properties)                                                                                          \
  KEEL_SLOT(listen, void *context, int dev, void *handle, void **listener)                                          \
  KEEL_SLOT(connect, void *context, int dev, void *handle, void **comm, ncclNetDeviceHandle_t **offload)            \
  KEEL_ACCEPT KEEL_MEMORY(size_t) KEEL_POST_PROFILED KEEL_FINISH KEEL_OFFLOADED KEEL_FUSE(members)                  \
  KEEL_SLOT(finalize, void *context)                                                                                \
  KEEL_SLOT(setNetAttr, void *context, ncclNetAttr_t *hints)

typedef struct {
  const char *name;
  KEEL_SLOT(init, ncclDebugLogger_t logger)
  KEEL_DEVICES(ncclNetProperties_v6_t)
  KEEL_LISTEN
  KEEL_SLOT(connect, int dev, void *handle, void **comm)
  KEEL_SLOT(accept, void *listener, void **comm)
  KEEL_MEMORY(int) KEEL_POST(int) KEEL_FINISH
} ncclNet_v6_t;

typedef struct { KEEL_TABLE_V7(ncclNetProperties_v7_t, int, int) } ncclNet_v7_t;
typedef struct { KEEL_TABLE_V7(ncclNetProperties_v8_t, size_t, int) } ncclNet_v8_t;
typedef struct {
  KEEL_TABLE_V7(ncclNetProperties_v9_t, size_t, size_t) KEEL_FUSE(ncclNetVDeviceProps_v9_t)
} ncclNet_v9_t;

typedef struct {
  const char *name;
  KEEL_SLOT(init, ncclDebugLogger_t logger, ncclProfilerCallback_t profiler)
  KEEL_DEVICES(ncclNetProperties_v9_t)
  KEEL_LISTEN
  KEEL_SLOT(connect, int dev, ncclNetCommConfig_t *config, void *handle, void **comm, ncclNetDeviceHandle_t **offload)
  KEEL_ACCEPT KEEL_MEMORY(size_t) KEEL_POST_PROFILED KEEL_FINISH KEEL_OFFLOADED KEEL_FUSE(ncclNetVDeviceProps_v9_t)
} ncclNet_v10_t;

typedef struct { KEEL_TABLE_V11(ncclNetProperties_v11_t, ncclNetVDeviceProps_v9_t) } ncclNet_v11_t;
typedef struct { KEEL_TABLE_V11(ncclNetProperties_v12_t, ncclNetVDeviceProps_v12_t) } ncclNet_v12_t;

#endif
