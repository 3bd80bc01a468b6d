// The functions of the C library that device code calls.
#pragma once

extern "C" __device__ double __ocml_exp_f64(double), __ocml_expm1_f64(double),
    __ocml_log_f64(double), __ocml_log1p_f64(double);
extern "C" __device__ float __ocml_expm1_f32(float), __ocml_log1p_f32(float);

SOFTFUSE_DEVICE double exp(double x) { return __ocml_exp_f64(x); }
SOFTFUSE_DEVICE double expm1(double x) { return __ocml_expm1_f64(x); }
SOFTFUSE_DEVICE double log(double x) { return __ocml_log_f64(x); }
SOFTFUSE_DEVICE double log1p(double x) { return __ocml_log1p_f64(x); }
SOFTFUSE_DEVICE double fabs(double x) { return __builtin_fabs(x); }
SOFTFUSE_DEVICE long long llrint(double x) { return static_cast<long long>(__builtin_rint(x)); }

SOFTFUSE_DEVICE float expf(float x) { return __builtin_expf(x); }
SOFTFUSE_DEVICE float expm1f(float x) { return __ocml_expm1_f32(x); }
SOFTFUSE_DEVICE float logf(float x) { return __builtin_logf(x); }
SOFTFUSE_DEVICE float log1pf(float x) { return __ocml_log1p_f32(x); }
SOFTFUSE_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
SOFTFUSE_DEVICE float floorf(float x) { return __builtin_floorf(x); }
SOFTFUSE_DEVICE float sqrtf(float x) { return __builtin_sqrtf(x); }
SOFTFUSE_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
SOFTFUSE_DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
SOFTFUSE_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

SOFTFUSE_DEVICE void* memcpy(void* to, const void* from, size_t bytes) {
  return __builtin_memcpy(to, from, bytes);
}
