// What the expressions of arithmetic.py call. A register is 64 raw bits, whatever its type.
#include <stdint.h>

typedef uint64_t Bits;

#define CAST(From, To, x) (((union { From from; To to; }){.from = (x)}).to)

static inline float from_f32(Bits x) { return CAST(uint32_t, float, x); }
static inline double from_f64(Bits x) { return CAST(Bits, double, x); }
static inline float from_f16(Bits x) { return CAST(uint16_t, _Float16, x); }
static inline float from_bf16(Bits x) { return from_f32(x << 16); }

// A GPU has one float32 NaN, whose sign is clear.
static inline Bits to_f32(float x) { return x != x ? 0x7fffffff : CAST(float, uint32_t, x); }
static inline Bits to_f64(double x) { return CAST(double, Bits, x); }
static inline Bits to_f16(double x) { return CAST(_Float16, uint16_t, x); }
static inline Bits to_bf16(float x) {
  Bits bits = to_f32(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline float flushed(float x) {
  return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x;
}

// The hardware's approximations may be off by two units in the last place. This one is off by one,
// in a direction that depends on the bits, unless the result is a power of two.
static inline float approximate(float x) {
  uint32_t bits = CAST(float, uint32_t, x);
  if (x != x || bits << 9 == 0) return x;
  return from_f32(bits & 2 ? bits + 1 : bits - 1);
}

// A conversion to an integer saturates at `least` and `most`.
static inline Bits saturated(double x, int64_t least, Bits most, Bits for_nan) {
  if (x != x) return for_nan;
  return x >= (double)most ? most : x <= (double)least ? (Bits)least : x < 0 ? (Bits)(int64_t)x : (Bits)x;
}

// prmt: each nibble of `choice` takes one of the eight bytes, or that byte's sign.
static inline Bits permuted(uint32_t low, uint32_t high, uint32_t choice) {
  Bits bytes = (Bits)high << 32 | low, result = 0;
  for (int at = 0; at < 4; at++) {
    int nibble = choice >> 4 * at & 15;
    Bits byte = bytes >> 8 * (nibble & 7) & 255;
    result |= (nibble & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * at;
  }
  return result;
}
