// What the kernels of this folder need in place of ROCm's headers and libraries.
#define KERNEL extern "C" __attribute__((global)) __attribute__((amdgpu_flat_work_group_size(1, 256))) void
#define DEVICE __attribute__((device))
#define SHARED __attribute__((shared))

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
using half = _Float16;
using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;

#if defined(__GFX9__)
constexpr int kWave = 64;
#else
constexpr int kWave = 32;
#endif

DEVICE inline int thread() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE inline int group() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE inline int item() { return group() * __builtin_amdgcn_workgroup_size_x() + thread(); }
DEVICE inline int lane() { return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)); }

DEVICE inline void sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE inline auto buffer(void* base, int bytes) {
  return __builtin_amdgcn_make_buffer_rsrc(base, 0, bytes, kWave == 64 ? 0x00027000 : 0x31014000);
}
