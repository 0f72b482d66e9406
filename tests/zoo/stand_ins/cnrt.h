/* The few names of Cambricon's runtime that the adapter in docs/mluop.md uses. */
#pragma once
#include <stddef.h>

typedef enum { cnrtSuccess, cnrtErrorNoDevice, cnrtErrorNoMem, cnrtErrorArgsInvalid } cnrtRet_t;
typedef enum { cnrtMemcpyHostToDev, cnrtMemcpyDevToHost } cnrtMemTransDir_t;
typedef struct Queue *cnrtQueue_t;

cnrtRet_t cnrtSetDevice(int device);
cnrtRet_t cnrtQueueCreate(cnrtQueue_t *queue);
cnrtRet_t cnrtQueueSync(cnrtQueue_t queue);
cnrtRet_t cnrtMalloc(void **memory, size_t bytes);
cnrtRet_t cnrtFree(void *memory);
cnrtRet_t cnrtMemcpy(void *to, void *from, size_t bytes, cnrtMemTransDir_t direction);
