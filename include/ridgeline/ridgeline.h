/* ridgeline's C ABI. Arrays are DLTensors, in any strides; null strides mean row-major and dense.
 *
 * Each operation has a function that runs it and a function that gives the workspace which that call needs.
 * Both check everything before anything is written, and neither allocates device memory or synchronises.
 *
 * Structs begin with their own size. Zero them and set `struct_size`: zero is the default of every other
 * field. When a struct grows, the library's minor version changes, and programs must be compiled again. */
#ifndef RIDGELINE_RIDGELINE_H_
#define RIDGELINE_RIDGELINE_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define RL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  RL_OK = 0,
  RL_INVALID_VALUE = 1,      /* A bad shape, device, overlap, option or workspace. */
  RL_INVALID_TYPE = 2,       /* A bad dtype, or a missing array. */
  RL_UNSUPPORTED_DEVICE = 3, /* No driver, an old GPU, or a build without GPU kernels. */
  RL_DEVICE_ERROR = 4,       /* CUDA or WebGPU refused a call. */
  RL_OUT_OF_MEMORY = 5,      /* The host is out of memory. */
  RL_INTERNAL_ERROR = 6
} rl_status;

typedef struct {
  size_t struct_size;
  DLDevice device; /* Where the arrays are. If it is left zero, the arrays' own device is used. */
  void* stream; /* A cudaStream_t. Ignored on WebGPU, and on the CPU, where a call returns when it is done. */
  /* Scratch memory on the device, with any alignment and contents. It is in use until the stream has run the
   * call. */
  void* workspace;
  size_t workspace_size;
  int32_t batch_invariant; /* Nonzero: a row's bits do not depend on the other rows. */
  int32_t allow_tf32;      /* Nonzero: a GPU may round fp32 operands to TF32. */
  int32_t num_sms;         /* The most SMs to use; 0 for all. */
  int32_t num_threads;     /* The most CPU threads to use; 0 for one for each available CPU. */
} rl_context;

typedef enum {
  RL_ACTIVATION_NONE = 0,
  RL_ACTIVATION_RELU = 1,
  RL_ACTIVATION_GELU = 2,
  RL_ACTIVATION_GELU_TANH = 3,
  RL_ACTIVATION_SILU = 4,
  /* These three are gated: the weight has 2N rows, and the result has N columns. */
  RL_ACTIVATION_SWIGLU = 5,
  RL_ACTIVATION_GEGLU = 6,
  RL_ACTIVATION_CLAMPED_SWIGLU = 7,
  /* A ReLU that follows the residual. Only rl_linear and rl_conv2d take it. */
  RL_ACTIVATION_ADD_RELU = 8,
  /* Only the linear layers take these two. The first is gated, with the tanh form of GELU. */
  RL_ACTIVATION_GEGLU_TANH = 9,
  RL_ACTIVATION_SQUARED_RELU = 10
} rl_activation;

/* Where the gate's rows are in a gated weight. */
typedef enum { RL_GATE_FIRST = 0, RL_GATE_SECOND = 1, RL_GATE_INTERLEAVED = 2 } rl_gate_layout;

typedef enum {
  RL_FORMAT_NONE = 0,
  RL_FORMAT_FP8_E4M3 = 1,
  RL_FORMAT_FP8_E5M2 = 2,
  RL_FORMAT_MXFP4 = 3,
  RL_FORMAT_NVFP4 = 4,
  RL_FORMAT_INT4 = 5,
  RL_FORMAT_INT8 = 6
} rl_format;

/* Marks the array that it is passed with as the stored values of a quantised array: real value = (stored
 * value minus the zero point of its block) x the scale of its block x the global scale. */
typedef struct {
  size_t struct_size;
  const DLTensor* scales;
  const DLTensor* global_scale; /* Optional, and not for integers. */
  /* The rows and columns that one scale covers, on the last two axes. -1 means the whole axis. */
  int64_t block_rows;
  int64_t block_columns;
  int32_t format; /* An rl_format. */
  /* For rl_quantize: nonzero rounds float32 scales up to powers of two, as UE8M0 scales always are. */
  int32_t power_of_two;
  /* Optional, and only for integers: in the shape of the scales, and the dtype of the stored values. */
  const DLTensor* zeros;
} rl_quantization;

typedef struct {
  size_t struct_size;
  const rl_quantization* a_quantization;
  const rl_quantization* b_quantization;
  int64_t constant_b; /* As rl_linear_options.constant_weight. */
} rl_matmul_options;

typedef struct {
  size_t struct_size;
  const DLTensor* bias;
  const DLTensor* residual; /* May be exactly `out`. */
  int32_t activation;       /* An rl_activation. */
  int32_t gate_layout;      /* An rl_gate_layout. */
  /* For RL_ACTIVATION_CLAMPED_SWIGLU: with g = min(gate, limit) and u = clamp(up, -limit, limit), the result
   * is g * sigmoid(alpha * g) * (u + up_offset). */
  double swiglu_alpha;
  double swiglu_limit;
  double swiglu_up_offset;
  const rl_quantization* x_quantization;
  const rl_quantization* weight_quantization;
  /* Quantises the result, with the format's default block and scale dtype. */
  const rl_quantization* out_quantization;
  int64_t quantize_input; /* An rl_format. An unquantised x is first quantised to it. */
  /* Nonzero promises that the previous kernel in the stream writes neither the weight nor its scales. They
   * may then be loaded before that kernel has ended (programmatic dependent launch). */
  int64_t constant_weight;
  /* Multiplies the result before the residual is added. rl_grouped_linear refuses one. */
  const DLTensor* scale;
  /* Nonzero lets FP8 tensor cores keep a whole sum in their accumulators, which have about 14 bits. */
  int64_t fast_accum;
} rl_linear_options;

typedef struct {
  size_t struct_size;
  const DLTensor* b1;
  const DLTensor* b2;
  const DLTensor* residual; /* May be exactly `out`. */
  /* As in rl_linear_options, for the first layer. */
  int32_t activation;
  int32_t gate_layout;
  double swiglu_alpha;
  double swiglu_limit;
  double swiglu_up_offset;
  const rl_quantization* x_quantization;
  const rl_quantization* w1_quantization;
  const rl_quantization* w2_quantization;
  int64_t constant_weights; /* As rl_linear_options.constant_weight, for both weights. */
} rl_mlp_options;

typedef struct {
  size_t struct_size;
  const DLTensor* b_gate_up;
  const DLTensor* b_down;
  const DLTensor* residual; /* May be exactly `out`. */
  /* As in rl_linear_options. Most models want RL_ACTIVATION_SWIGLU. */
  int32_t activation;
  int32_t gate_layout;
  double swiglu_alpha;
  double swiglu_limit;
  double swiglu_up_offset;
  const rl_quantization* x_quantization;
  const rl_quantization* w_gate_up_quantization;
  const rl_quantization* w_down_quantization;
  int64_t quantize_input;   /* An rl_format. The hidden layer and an unquantised x are quantised to it. */
  int64_t constant_weights; /* As rl_linear_options.constant_weight, for both weights. */
} rl_moe_options;

typedef struct {
  size_t struct_size;
  /* If given, it receives the log-sum-exp of the scores: float32, in out's shape without its last axis. */
  const DLTensor* lse;
  /* Attention sinks: one extra logit for each head, which enters only the softmax's denominator. */
  const DLTensor* sinks;
  int64_t is_causal;
  int32_t has_scale; /* If it is 0, the scale is 1 / sqrt(head_dim). */
  /* If it is nonzero, a query sees window_left keys before its position and window_right after it. -1 means
   * no limit. */
  int32_t has_window;
  double scale;
  int64_t window_left;
  int64_t window_right;
  double softcap; /* If it is not 0, a scaled score x becomes softcap * tanh(x / softcap). */
  /* An operand that has one of these is quantised. A paged cache must then be FP8, with one scale for each
   * row of a head at most. */
  const rl_quantization* q_quantization;
  const rl_quantization* k_quantization;
  const rl_quantization* v_quantization;
  int64_t
      quantize_input; /* RL_FORMAT_FP8_E4M3 makes rl_attention quantise q and k before it multiplies them. */
} rl_attention_options;

typedef struct {
  size_t struct_size;
  const rl_quantization* k_quantization; /* FP8, with one scale for each key at most. */
  /* If it is not 0, `out` has this many columns. In rl_indexer_logits, they then count from each row's start.
   */
  int64_t max_keys;
  int64_t leave_rest; /* Nonzero: columns outside a row's range are not written. Otherwise they get -inf. */
} rl_indexer_options;

typedef enum { RL_CONV_AUTO = 0, RL_CONV_DIRECT = 1, RL_CONV_WINOGRAD = 2 } rl_conv_algorithm;

typedef struct {
  size_t struct_size;
  const DLTensor* bias;     /* [filters], or [N, filters] for a separate bias in each image. */
  const DLTensor* residual; /* May be exactly `out`. */
  /* Each pair is for H and then W. A stride, dilation, `groups` or `upsample` of 0 means 1. */
  int64_t stride[2];
  int64_t padding[2];
  int64_t dilation[2];
  int64_t same_padding; /* Nonzero: ignore `padding`, and pad so that the output has the input's H and W. */
  int64_t groups;
  int64_t upsample; /* The factor of a nearest-neighbour upsampling of x along H and W, which comes first. */
  int32_t activation;      /* An rl_activation that is not gated. */
  int32_t algorithm;       /* An rl_conv_algorithm. */
  int64_t constant_weight; /* As in rl_linear_options. */
  const DLTensor* gain;    /* [filters]. It multiplies the convolution before the bias is added. */
} rl_conv2d_options;

/* As rl_conv2d_options, for T, H and W. */
typedef struct {
  size_t struct_size;
  const DLTensor* bias;
  const DLTensor* residual;
  int64_t stride[3];
  int64_t padding[3];     /* Before the first position. */
  int64_t end_padding[3]; /* After the last. */
  int64_t dilation[3];
  int64_t same_padding;
  int64_t groups;
  int32_t activation;
  int32_t algorithm;
  int64_t constant_weight;
} rl_conv3d_options;

typedef struct {
  size_t struct_size;
  const DLTensor* weight;
  const DLTensor* bias;
  int64_t activation; /* An rl_activation that is not gated. */
} rl_group_norm_options;

typedef struct {
  size_t struct_size;
  const DLTensor* weight;
  const DLTensor* residual;
  /* Receives x + residual, which is what is normalised. It has their dtype, or float32 if their dtypes
   * differ. */
  const DLTensor* sum;
  const rl_quantization* out_quantization; /* As in rl_linear_options. */
  double weight_offset;                    /* Is added to the weight. */
  const DLTensor* bias;
  int32_t activation;   /* An rl_activation that is not gated. */
  int32_t eps_is_floor; /* Nonzero: the mean square is raised to eps, not added to it. */
} rl_rms_norm_options;

typedef struct {
  size_t struct_size;
  int32_t interleaved;  /* Nonzero: a pair is two neighbours. Otherwise its values are d / 2 apart. */
  int32_t full_tables;  /* Nonzero: cos and sin have d columns, one for each value. */
  const DLTensor* norm; /* The weight of an RMS norm of each head, or of all heads, before the rotation. */
  double eps;
  double weight_offset;
} rl_rope_options;

/* The fields are as in rl_rope_options. */
typedef struct {
  size_t struct_size;
  int32_t interleaved;
  int32_t full_tables;
  const DLTensor* q_norm;
  const DLTensor* k_norm;
  double eps;
  double weight_offset;
} rl_rope_and_cache_options;

typedef struct {
  size_t struct_size;
  /* These are as in rl_rope_and_cache, with a row of cos and sin for each sequence. */
  const DLTensor* cos;
  const DLTensor* sin;
  int32_t interleaved;
  int32_t full_tables;
  const DLTensor* q_norm;
  const DLTensor* k_norm;
  double eps;
  double weight_offset;
  /* These are as in rl_attention_options. `window` is its window_left. */
  const DLTensor* sinks;
  int32_t has_scale;
  int32_t has_window;
  double scale;
  int64_t window;
  double softcap;
  /* Nonzero promises that the kernel just before this call writes neither the caches, the page table nor the
   * lengths. A GPU then loads them while that kernel runs. */
  int64_t load_early;
} rl_attention_decode_options;

typedef enum { RL_SCORING_SOFTMAX = 0, RL_SCORING_SIGMOID = 1 } rl_scoring;

typedef struct {
  size_t struct_size;
  int32_t scoring;      /* An rl_scoring. */
  int32_t renormalize;  /* Nonzero: a token's weights add up to `scale`. */
  const DLTensor* bias; /* Is added to the scores for the choice, but not for the weights. */
  /* For each of these, 0 means 1. */
  int32_t groups;
  int32_t top_groups;
  double scale;
} rl_route_options;

typedef struct {
  size_t struct_size;
  /* As in rl_route_options. */
  int32_t scoring;
  int32_t renormalize;
  const DLTensor* bias;
  int32_t groups;
  int32_t top_groups;
  double scale;
  /* As in rl_moe_options. */
  const DLTensor* b_gate_up;
  const DLTensor* b_down;
  const DLTensor* residual;
  int32_t activation;
  int32_t gate_layout;
  double swiglu_alpha;
  double swiglu_limit;
  double swiglu_up_offset;
  const rl_quantization* w_gate_up_quantization;
  const rl_quantization* w_down_quantization;
  int64_t quantize_input;
  int64_t constant_weights;
} rl_routed_moe_options;

typedef struct {
  size_t struct_size;
  int64_t generator; /* An rl_generator. */
  /* Each of these that is given has a value for each row, in place of rl_sample's number. */
  const DLTensor* temperatures;
  const DLTensor* top_ks;
  const DLTensor* top_ps;
  const DLTensor* min_ps;
} rl_sample_options;

#define RL_EVERY_AXIS INT32_MIN

typedef enum { RL_THREEFRY = 0, RL_THREEFRY_LEGACY = 1, RL_PHILOX = 2 } rl_generator;

/* Where a slice of random numbers comes from. */
typedef struct {
  size_t struct_size;
  uint32_t key[2];
  /* Optional: uint32 [2] on out's device, in place of `key`. May be exactly `out`. */
  const DLTensor* key_array;
  const DLTensor* start_array; /* Optional: one integer on out's device, which is added to `start`. */
  int64_t start;               /* The index in the stream of the slice's first element. */
  int64_t total;     /* The whole stream's length, or 0. A slice from RL_THREEFRY_LEGACY needs it. */
  int32_t generator; /* An rl_generator. */
  /* 16-bit normals are sampled in float32 and then rounded. -1 asks for JAX's coarser ones, which are sampled
   * in 16 bits. */
  int32_t in_float32;
} rl_random_stream;

RL_API const char* rl_version(void);

/* Returns the message of this thread's last failure. It stays valid until the thread's next failure. */
RL_API const char* rl_last_error(void);

/* A null `context` or `options` means the defaults. In every GEMM, out's dtype chooses the result's dtype. */

/* out = activation(x @ weight.T + bias) + residual */
RL_API rl_status rl_linear(const rl_context* context, const DLTensor* out, const DLTensor* x,
                           const DLTensor* weight, const rl_linear_options* options);
RL_API rl_status rl_linear_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                          const DLTensor* weight, const rl_linear_options* options,
                                          size_t* size);

/* rl_linear with weight[g] and bias[g] for rows offsets[g] to offsets[g + 1] of x. Other rows get the
 * residual, or 0. The offsets are int32 or int64. An offset that decreases or lies outside x is an error on
 * the CPU, and is clamped on a GPU. */
RL_API rl_status rl_grouped_linear(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                   const DLTensor* weight, const DLTensor* offsets,
                                   const rl_linear_options* options);
RL_API rl_status rl_grouped_linear_workspace_size(const rl_context* context, const DLTensor* out,
                                                  const DLTensor* x, const DLTensor* weight,
                                                  const DLTensor* offsets, const rl_linear_options* options,
                                                  size_t* size);

/* out = activation(x @ w1.T + b1) @ w2.T + b2 + residual. If x is not quantised, the hidden layer is rounded
 * to x's dtype. */
RL_API rl_status rl_mlp(const rl_context* context, const DLTensor* out, const DLTensor* x, const DLTensor* w1,
                        const DLTensor* w2, const rl_mlp_options* options);
RL_API rl_status rl_mlp_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                       const DLTensor* w1, const DLTensor* w2, const rl_mlp_options* options,
                                       size_t* size);

/* out[t] = residual[t] + the sum over j of expert_weights[t, j] * expert(x[t]), for the expert
 * expert_ids[t, j]. An id of -1 adds nothing. Any other id out of range is an error on the CPU, and counts as
 * -1 on a GPU. */
RL_API rl_status rl_moe(const rl_context* context, const DLTensor* out, const DLTensor* x,
                        const DLTensor* w_gate_up, const DLTensor* w_down, const DLTensor* expert_ids,
                        const DLTensor* expert_weights, const rl_moe_options* options);
RL_API rl_status rl_moe_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                       const DLTensor* w_gate_up, const DLTensor* w_down,
                                       const DLTensor* expert_ids, const DLTensor* expert_weights,
                                       const rl_moe_options* options, size_t* size);

/* out = softmax(scale * q @ k.T + mask) @ v, on [..., heads, length, head_dim]. `mask` may be null. A bool
 * mask lets a query see a key where it is true, and any other mask is added to the scores. Causal masks and
 * windows align the first query with the first key. */
RL_API rl_status rl_attention(const rl_context* context, const DLTensor* out, const DLTensor* q,
                              const DLTensor* k, const DLTensor* v, const DLTensor* mask,
                              const rl_attention_options* options);
RL_API rl_status rl_attention_workspace_size(const rl_context* context, const DLTensor* out,
                                             const DLTensor* q, const DLTensor* k, const DLTensor* v,
                                             const DLTensor* mask, const rl_attention_options* options,
                                             size_t* size);

/* Attention on packed [tokens, heads, head_dim], where sequence s has rows cu_seqlens[s] to
 * cu_seqlens[s + 1]. Causal masks and windows align a sequence's last query with its last key. Bounds that
 * decrease or lie outside the arrays are an error on the CPU, and are clamped on a GPU. */
RL_API rl_status rl_attention_varlen(const rl_context* context, const DLTensor* out, const DLTensor* q,
                                     const DLTensor* k, const DLTensor* v, const DLTensor* cu_seqlens_q,
                                     const DLTensor* cu_seqlens_k, const rl_attention_options* options);
RL_API rl_status rl_attention_varlen_workspace_size(const rl_context* context, const DLTensor* out,
                                                    const DLTensor* q, const DLTensor* k, const DLTensor* v,
                                                    const DLTensor* cu_seqlens_q,
                                                    const DLTensor* cu_seqlens_k,
                                                    const rl_attention_options* options, size_t* size);

/* rl_attention_varlen with paged caches of [pages, page_size, kv_heads, head_dim]. If cu_seqlens_q is null, q
 * is [batch, heads, length, head_dim] or [batch, heads, head_dim]. Pages and lengths out of range are an
 * error on the CPU, and are clamped on a GPU. */
RL_API rl_status rl_attention_paged(const rl_context* context, const DLTensor* out, const DLTensor* q,
                                    const DLTensor* k_cache, const DLTensor* v_cache,
                                    const DLTensor* page_table, const DLTensor* kv_lengths,
                                    const DLTensor* cu_seqlens_q, const rl_attention_options* options);
RL_API rl_status rl_attention_paged_workspace_size(const rl_context* context, const DLTensor* out,
                                                   const DLTensor* q, const DLTensor* k_cache,
                                                   const DLTensor* v_cache, const DLTensor* page_table,
                                                   const DLTensor* kv_lengths, const DLTensor* cu_seqlens_q,
                                                   const rl_attention_options* options, size_t* size);

/* From attention's result and log-sum-exp over each of two disjoint sets of keys, computes those over both.
 * `out` may be exactly a or b. */
RL_API rl_status rl_merge_attention(const rl_context* context, const DLTensor* out, const DLTensor* lse,
                                    const DLTensor* a, const DLTensor* a_lse, const DLTensor* b,
                                    const DLTensor* b_lse);

/* out[i, j] = the sum over h of weights[i, h] * relu(q[i, h] . k[j]), for starts[i] <= j < ends[i]. q is
 * [queries, heads, head_dim] and k is [keys, head_dim]. Ranges are clamped to the keys. */
RL_API rl_status rl_indexer_logits(const rl_context* context, const DLTensor* out, const DLTensor* q,
                                   const DLTensor* k, const DLTensor* weights, const DLTensor* starts,
                                   const DLTensor* ends, const rl_indexer_options* options);

/* The same for q of [batch, queries, heads, head_dim] and a cache of [pages, page_size, head_dim]. Each query
 * has its own length. */
RL_API rl_status rl_indexer_logits_paged(const rl_context* context, const DLTensor* out, const DLTensor* q,
                                         const DLTensor* k_cache, const DLTensor* weights,
                                         const DLTensor* page_table, const DLTensor* kv_lengths,
                                         const rl_indexer_options* options);

/* out = activation(convolution(x, weight) + bias) + residual. Whatever their strides, x is [N, C, H, W] and
 * the weight [filters, C / groups, height, width]. */
RL_API rl_status rl_conv2d(const rl_context* context, const DLTensor* out, const DLTensor* x,
                           const DLTensor* weight, const rl_conv2d_options* options);
RL_API rl_status rl_conv2d_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                          const DLTensor* weight, const rl_conv2d_options* options,
                                          size_t* size);

/* The same for x of [N, C, T, H, W], and a weight of [filters, C / groups, frames, height, width]. */
RL_API rl_status rl_conv3d(const rl_context* context, const DLTensor* out, const DLTensor* x,
                           const DLTensor* weight, const rl_conv3d_options* options);
RL_API rl_status rl_conv3d_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                          const DLTensor* weight, const rl_conv3d_options* options,
                                          size_t* size);

/* out = activation((x - mean) / sqrt(variance + eps) * weight + bias), over each group of the channels of x,
 * which is [N, C, ...]. In every norm, `out` may be exactly x. */
RL_API rl_status rl_group_norm(const rl_context* context, const DLTensor* out, const DLTensor* x,
                               int64_t num_groups, double eps, const rl_group_norm_options* options);
RL_API rl_status rl_group_norm_workspace_size(const rl_context* context, const DLTensor* out,
                                              const DLTensor* x, int64_t num_groups, double eps,
                                              const rl_group_norm_options* options, size_t* size);

/* out = (x - mean) / sqrt(variance + eps) * weight + bias, over the last axis. `weight` and `bias` may be
 * null. Needs no workspace. */
RL_API rl_status rl_layer_norm(const rl_context* context, const DLTensor* out, const DLTensor* x,
                               const DLTensor* weight, const DLTensor* bias, double eps);

/* out = x / sqrt(mean(x * x) + eps) * weight, over the last axis */
RL_API rl_status rl_rms_norm(const rl_context* context, const DLTensor* out, const DLTensor* x, double eps,
                             const rl_rms_norm_options* options);
RL_API rl_status rl_rms_norm_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                            double eps, const rl_rms_norm_options* options, size_t* size);

/* rl_linear of the RMS norm of x, whose weight is norm_weight + weight_offset */
RL_API rl_status rl_rms_norm_linear(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                    const DLTensor* norm_weight, const DLTensor* weight, double eps,
                                    double weight_offset, const rl_linear_options* options);
RL_API rl_status rl_rms_norm_linear_workspace_size(const rl_context* context, const DLTensor* out,
                                                   const DLTensor* x, const DLTensor* norm_weight,
                                                   const DLTensor* weight, double eps, double weight_offset,
                                                   const rl_linear_options* options, size_t* size);

/* Rotates the first d values of each head of x. cos and sin are [..., d / 2], and broadcast against x. `out`
 * may be exactly x. Needs no workspace. */
RL_API rl_status rl_rope(const rl_context* context, const DLTensor* out, const DLTensor* x,
                         const DLTensor* cos, const DLTensor* sin, const rl_rope_options* options);

/* Rotates q into `out`, and k into its cache, and copies v into its own. They are [tokens, heads, head_dim].
 * cos and sin are tables that `positions` index. A slot of -1 writes nothing. Needs no workspace. */
RL_API rl_status rl_rope_and_cache(const rl_context* context, const DLTensor* out, const DLTensor* q,
                                   const DLTensor* k, const DLTensor* v, const DLTensor* cos,
                                   const DLTensor* sin, const DLTensor* positions, const DLTensor* k_cache,
                                   const DLTensor* v_cache, const DLTensor* slots,
                                   const rl_rope_and_cache_options* options);

/* rl_rope_and_cache and then rl_attention_paged, for one new token of each sequence. kv_lengths count that
 * token. */
RL_API rl_status rl_attention_decode(const rl_context* context, const DLTensor* out, const DLTensor* q,
                                     const DLTensor* k, const DLTensor* v, const DLTensor* k_cache,
                                     const DLTensor* v_cache, const DLTensor* page_table,
                                     const DLTensor* kv_lengths, const rl_attention_decode_options* options);
RL_API rl_status rl_attention_decode_workspace_size(const rl_context* context, const DLTensor* out,
                                                    const DLTensor* q, const DLTensor* k, const DLTensor* v,
                                                    const DLTensor* k_cache, const DLTensor* v_cache,
                                                    const DLTensor* page_table, const DLTensor* kv_lengths,
                                                    const rl_attention_decode_options* options, size_t* size);

/* rl_moe on the experts that rl_route chooses. */
RL_API rl_status rl_routed_moe(const rl_context* context, const DLTensor* out, const DLTensor* x,
                               const DLTensor* w_gate_up, const DLTensor* w_down, const DLTensor* logits,
                               int32_t top_k, const rl_routed_moe_options* options);
RL_API rl_status rl_routed_moe_workspace_size(const rl_context* context, const DLTensor* out,
                                              const DLTensor* x, const DLTensor* w_gate_up,
                                              const DLTensor* w_down, const DLTensor* logits, int32_t top_k,
                                              const rl_routed_moe_options* options, size_t* size);

/* Chooses each token's top_k experts from logits of [tokens, experts]. ids is int32, and weights is float32.
 * Needs no workspace. */
RL_API rl_status rl_route(const rl_context* context, const DLTensor* ids, const DLTensor* weights,
                          const DLTensor* logits, int32_t top_k, const rl_route_options* options);

/* Samples an int32 token from each row of logits. `key` is uint32 [2]. A temperature of 0 is greedy, and a
 * top_k of 0, a top_p of 1 and a min_p of 0 cut nothing. */
RL_API rl_status rl_sample(const rl_context* context, const DLTensor* out, const DLTensor* logits,
                           const DLTensor* key, double temperature, int64_t top_k, double top_p, double min_p,
                           const rl_sample_options* options);
RL_API rl_status rl_sample_workspace_size(const rl_context* context, const DLTensor* out,
                                          const DLTensor* logits, const DLTensor* key, double temperature,
                                          int64_t top_k, double top_p, double min_p,
                                          const rl_sample_options* options, size_t* size);

/* out = a @ b, with NumPy's broadcasting */
RL_API rl_status rl_matmul(const rl_context* context, const DLTensor* out, const DLTensor* a,
                           const DLTensor* b, const rl_matmul_options* options);
RL_API rl_status rl_matmul_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* a,
                                          const DLTensor* b, const rl_matmul_options* options, size_t* size);

/* out = alpha * (a @ b) + beta * c, where c may be exactly `out` and is not read if beta is 0 */
RL_API rl_status rl_addmm(const rl_context* context, const DLTensor* out, const DLTensor* c,
                          const DLTensor* a, const DLTensor* b, double alpha, double beta,
                          const rl_matmul_options* options);
RL_API rl_status rl_addmm_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* c,
                                         const DLTensor* a, const DLTensor* b, double alpha, double beta,
                                         const rl_matmul_options* options, size_t* size);

/* Writes x's quantised values to `out`, and their scales to the arrays of `quantization`. The scales may be
 * floating-point, UE8M0, or E4M3 with a global scale. */
RL_API rl_status rl_quantize(const rl_context* context, const DLTensor* out,
                             const rl_quantization* quantization, const DLTensor* x);
RL_API rl_status rl_quantize_workspace_size(const rl_context* context, const DLTensor* out,
                                            const rl_quantization* quantization, const DLTensor* x,
                                            size_t* size);

/* out = the dequantised values of `data`. Needs no workspace. */
RL_API rl_status rl_dequantize(const rl_context* context, const DLTensor* out, const DLTensor* data,
                               const rl_quantization* quantization);

/* out[...] = value. Needs no workspace. */
RL_API rl_status rl_fill(const rl_context* context, const DLTensor* out, double value);

/* out = the sum of x along an axis, or along RL_EVERY_AXIS. Both may also be float64. */
RL_API rl_status rl_sum(const rl_context* context, const DLTensor* out, const DLTensor* x, int32_t axis);
RL_API rl_status rl_sum_workspace_size(const rl_context* context, const DLTensor* out, const DLTensor* x,
                                       int32_t axis, size_t* size);

/* These fill `out`, in row-major order, and need no workspace. Keys are uint32 [..., 2], and
 * rl_random_fold_in takes the stream's start as its data. Bits are unsigned integers, and Bernoulli's values
 * are bool. */
RL_API rl_status rl_random_split(const rl_context* context, const DLTensor* out,
                                 const rl_random_stream* stream);
RL_API rl_status rl_random_fold_in(const rl_context* context, const DLTensor* out,
                                   const rl_random_stream* stream);
RL_API rl_status rl_random_bits(const rl_context* context, const DLTensor* out,
                                const rl_random_stream* stream);
RL_API rl_status rl_random_uniform(const rl_context* context, const DLTensor* out,
                                   const rl_random_stream* stream, double minval, double maxval);
RL_API rl_status rl_random_normal(const rl_context* context, const DLTensor* out,
                                  const rl_random_stream* stream);
RL_API rl_status rl_random_bernoulli(const rl_context* context, const DLTensor* out,
                                     const rl_random_stream* stream, double p);

/* Writes to the scalar `out` the sum of `count` normals of out's dtype. */
RL_API rl_status rl_random_normal_sum(const rl_context* context, const DLTensor* out,
                                      const rl_random_stream* stream, int64_t count);
RL_API rl_status rl_random_normal_sum_workspace_size(const rl_context* context, const DLTensor* out,
                                                     const rl_random_stream* stream, int64_t count,
                                                     size_t* size);

#ifdef __cplusplus
}
#endif

#endif /* RIDGELINE_RIDGELINE_H_ */
