/* relu(x @ weight.T + bias) on the CPU, through the C ABI. */
#include <ridgeline/ridgeline.h>
#include <stdio.h>

static DLTensor float32_array(void* data, int32_t ndim, int64_t* shape) {
  const DLTensor array = {
      .data = data, .device = {kDLCPU, 0}, .ndim = ndim, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  return array;
}

int main(void) {
  float x_values[] = {1, 2, 3};
  float weight_values[] = {1, 0, -1, 1, 1, 1};
  float bias_values[] = {0.5F, 0.5F};
  float out_values[2];
  const DLTensor x = float32_array(x_values, 2, (int64_t[]){1, 3});
  const DLTensor weight = float32_array(weight_values, 2, (int64_t[]){2, 3});
  const DLTensor bias = float32_array(bias_values, 1, (int64_t[]){2});
  const DLTensor out = float32_array(out_values, 2, (int64_t[]){1, 2});

  const rl_linear_options options = {
      .struct_size = sizeof(options), .bias = &bias, .activation = RL_ACTIVATION_RELU};
  if (rl_linear(NULL, &out, &x, &weight, &options) != RL_OK) {
    fprintf(stderr, "%s\n", rl_last_error());
    return 1;
  }
  printf("%g %g\n", out_values[0], out_values[1]);
  return 0;
}
