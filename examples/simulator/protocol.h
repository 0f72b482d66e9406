/* What the adapter sends to the simulator. Every request but LAUNCH gets an int64_t in reply. */
#include <stdint.h>

enum { ALLOCATE, RELEASE, WRITE, READ, LAUNCH, WAIT, CYCLES };

/* ALLOCATE's reply is a block's number, or -1. The bytes of a WRITE follow its request, and those
 * of a READ come before its reply. */
typedef struct {
  int64_t verb, block, bytes;
} Request;

typedef struct {
  int64_t block; /* -1 if the tensor is absent or empty */
  int64_t offset, bits, strides[3];
} Operand;

/* Follows a LAUNCH. */
typedef struct {
  Operand px, py, boundary, p, ans;
  int64_t B, S, T, modified;
} Launch;
