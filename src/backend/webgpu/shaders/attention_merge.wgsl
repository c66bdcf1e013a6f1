// Merges the partial results of attention's key splits. An item is four columns of one query's result.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let item = item_index(id, thread);
  if (item >= p.items) { return; }
  let vectors = ceil_div(p.head_dim_v, 4);
  let column = item % vectors * 4;
  var work = Work();
  work.batch = item / vectors / p.queries / p.heads;
  work.result_batch = work.batch;
  work.head = item / vectors / p.queries % p.heads;
  work.first_row = item / vectors % p.queries;
  work.rows = 1;

  let first = work.batch * p.splits;
  var row_max = LOWEST;
  for (var split = first; split < first + p.splits; split++) {
    row_max = max(row_max, states_load(states_at(split, work.head, work.first_row, 0)));
  }
  var row_sum = 0.0;
  var acc = vec4f();
  for (var split = first; split < first + p.splits; split++) {
    let state = states_at(split, work.head, work.first_row, 0);
    let share = weights_of(vec4f(states_load(state)), vec4f(row_max));
    row_sum += share.x * states_load(state + 1);
    acc += share * partials_load4(partials_row(split, work.head, work.first_row, column, p.head_dim_v));
  }
  write_result(work, 0, column, acc, finish_softmax(work, 0, row_max, row_sum, column == 0));
}
