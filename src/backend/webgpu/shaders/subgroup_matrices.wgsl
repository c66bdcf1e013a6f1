// Subgroup matrices are loaded from and stored to arrays of 16-byte chunks, which offsets and strides count.

#if HALF_OPERANDS
alias Operand = f16;
#else
alias Operand = f32;
#end
alias Left = subgroup_matrix_left<Operand, FRAGMENT, FRAGMENT>;
alias Right = subgroup_matrix_right<Operand, FRAGMENT, FRAGMENT>;
alias Accumulator = subgroup_matrix_result<f32, FRAGMENT, FRAGMENT>;

// The chunks in one row of an operand's fragment, and of an accumulator's.
const OPERAND_CHUNKS = FRAGMENT / CHUNK;
const ACCUMULATOR_CHUNKS = FRAGMENT / 4;
