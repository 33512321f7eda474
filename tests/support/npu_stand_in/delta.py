"""The chunked delta rule. As the vendor's kernel does, it subtracts running sums of the log decay."""

import torch

from tests.support.npu_stand_in.chip import Chip, require


class Delta(Chip):
    def npu_chunk_gated_delta_rule(
        self, query, key, value, *, beta, initial_state, actual_seq_lengths, g, scale=1.0
    ):
        tensors = query, key, value, beta, initial_state
        self.enter("npu_chunk_gated_delta_rule", ("A2", "A3", "950"), [torch.bfloat16], *tensors)
        (_, heads, size), lengths = value.shape, actual_seq_lengths.tolist()
        require((g.dtype, actual_seq_lengths.dtype) == (torch.float32, torch.int32), "bad dtypes")
        require(query.shape[2] == size == 128 and heads <= 64 and heads % key.shape[1] == 0, "bad heads")
        require(initial_state.shape == (len(lengths), heads, size, size) and min(lengths) > 0, "bad rows")
        require(all(x.float().norm(dim=2).max() < 1.01 for x in (query, key)), "they must be of unit length")
        query, key = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (query, key))
        rows = zip(*(x.float().split(lengths) for x in (query, key, value, beta, g)), strict=True)
        outputs, states = [], []
        for row, state in zip(rows, initial_state, strict=True):
            for *chunk, log_decay in zip(*(x.split(64) for x in row), strict=True):
                decays = log_decay.cumsum(dim=0).diff(dim=0, prepend=torch.zeros_like(log_decay[:1])).exp()
                for q, k, v, strength, decay in zip(*chunk, decays, strict=True):
                    state = state * decay[:, None, None]
                    error = v[..., None] - state @ k[..., None]
                    state = state + strength[:, None, None] * error * k[:, None]
                    outputs.append((state @ q[..., None])[..., 0] * scale)
                state = state.bfloat16()
            states.append(state)
        return torch.stack(outputs).bfloat16(), torch.stack(states)
