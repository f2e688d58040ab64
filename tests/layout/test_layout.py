"""Properties of the layout, for random batches, on every rank of a ring."""

import re
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from openrlhf_actor.layout import pack, pad, partition, read_batch


@st.composite
def batches(draw):
    """Two token ids, so that nested prefixes and identical rows are common."""
    rows, width = draw(st.integers(1, 6)), draw(st.integers(1, 12))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    density = draw(st.sampled_from([0.0, 0.3, 0.8, 1.0]))
    sequences, mask, actions = torch.rand(3, rows, width, generator=generator)
    return (sequences < 0.2).long() + 1, mask < density, actions[:, draw(st.integers(1, width)) :] < 0.7


def wanted(sequences, mask, actions):
    """For each flat column of the (B, S - 1) result, the history and the label: written out from the contract."""
    width = sequences.shape[1]
    return {
        row * (width - 1) + at - 1: (tuple(sequences[row, :at][mask[row, :at]].tolist()), int(sequences[row, at]))
        for row in range(len(sequences))
        for at in range(width - actions.shape[1], width)
        if mask[row, at] and mask[row, :at].any() and actions[row, at - width]
    }


def histories(layouts):
    """For each slot, the tokens that attention shows it, its own last."""
    tokens = np.concatenate([layout.input_ids.reshape(-1) for layout in layouts])
    seen = []
    for layout in layouts:
        segments = layout.segments
        keys = np.arange(len(tokens)) if segments.kv_indices is None else segments.kv_indices
        for (first, last), (first_key, last_key) in zip(
            pairwise(segments.cu_seqlens_q), pairwise(segments.cu_seqlens_k), strict=True
        ):
            assert last > first
            for stop in range(last_key - (last - first) + 1, last_key + 1):
                assert keys[stop - 1] == len(seen)
                seen.append(tuple(tokens[keys[first_key:stop]].tolist()))
    assert len(seen) == len(tokens)
    return seen


def check_results(layouts, expected):
    seen, first = histories(layouts), layouts[0]
    got = {}
    for column, result in zip(first.batch.columns, first.results, strict=True):
        rank, row = divmod(result, first.row_capacity)
        got[column] = seen[rank * first.input_ids.size + layouts[rank].rows[row]], layouts[rank].labels[row]
    assert got == expected
    assert all(np.array_equal(layout.results, first.results) for layout in layouts)
    return seen


@settings(max_examples=100)
@given(batches())
def test_padded_rows_see_exactly_their_history(tensors):
    check_results([pad(read_batch(*tensors))], wanted(*tensors))


@settings(max_examples=400)
@given(batches(), st.booleans(), st.integers(1, 5), st.booleans())
def test_each_token_is_computed_once_and_sees_exactly_its_history(tensors, share, ranks, zigzag):
    batch, expected = read_batch(*tensors), wanted(*tensors)
    layouts = [pack(batch, share=share, rank=rank, ranks=ranks, zigzag=zigzag) for rank in range(ranks)]
    seen = check_results(layouts, expected)
    prefixes = [tuple(batch.tokens[a:c].tolist()) for a, b in pairwise(batch.bounds) for c in range(a + 1, b + 1)]
    assert [seen[slot] for slot in layouts[0].packed_index] == prefixes

    uses = np.concatenate([layout.multiplicity[0] for layout in layouts])
    positions = np.concatenate([layout.position_ids[0] for layout in layouts])
    assert uses.sum() == len(prefixes)
    assert (uses > 0).sum() == len(set(prefixes) if share else prefixes)
    assert all(positions[slot] == len(seen[slot]) - 1 for slot in np.flatnonzero(uses))
    assert len({(layout.input_ids.shape, layout.position_ids.max()) for layout in layouts}) == 1
    assert len(set(layouts[0].results)) == len(set(expected.values()) if share else expected)
    assert sum(len(layout.rows) for layout in layouts) <= len(set(layouts[0].results)) + ranks


@settings(max_examples=200)
@given(batches(), st.booleans(), st.integers(1, 4))
def test_each_segment_continues_from_the_end_of_its_parent(tensors, share, ranks):
    batch = read_batch(*tensors)
    keys, forks = [], []
    for rank in range(ranks):
        layout = pack(batch, share=share, rank=rank, ranks=ranks)
        segments, real = layout.segments, layout.multiplicity[0, layout.segments.cu_seqlens_q[:-1]] > 0
        listed = np.arange(layout.input_ids.size) if segments.kv_indices is None else segments.kv_indices
        keys += [listed[a:b].tolist() for a, b in pairwise(segments.cu_seqlens_k[: real.sum() + 1])]
        forks += segments.fork_positions[real].tolist()
        assert forks[len(forks) - real.sum() :] == layout.position_ids[0, segments.cu_seqlens_q[:-1]][real].tolist()
    for own, fork, start, stop, parent in zip(keys, forks, *segments.tree[:3], strict=True):
        assert own == ([] if parent == -1 else keys[parent]) + list(range(start, stop))
        assert fork == len(own) - (stop - start)
    assert set(segments.tree.last_tokens) <= set(segments.tree.stops - 1)


@given(batches(), st.booleans(), st.integers(1, 3), st.integers(1, 4))
def test_in_chunks_a_token_keeps_the_keys_of_its_own_chunk(tensors, share, ranks, size):
    def seen(segments):
        listed = np.arange(segments.cu_seqlens_q[-1]) if segments.kv_indices is None else segments.kv_indices
        for queries, (first, last) in zip(np.diff(segments.cu_seqlens_q), pairwise(segments.cu_seqlens_k), strict=True):
            yield from (listed[first : stop + 1].tolist() for stop in range(last - queries, last))

    for rank in range(ranks):
        segments = pack(read_batch(*tensors), share=share, rank=rank, ranks=ranks).segments
        assert list(seen(segments.in_chunks(size))) == [
            keys[(len(keys) - 1) // size * size :] for keys in seen(segments)
        ]


@settings(max_examples=100)
@given(batches(), st.integers(1, 3), st.integers(0, 99))
def test_tokens_and_rows_are_merged_only_where_their_keys_agree(tensors, ranks, seed):
    batch, random = read_batch(*tensors), np.random.default_rng(seed)
    state = (random.random((len(batch.tokens), 2)) < 0.1).astype(np.int64)
    keyed = batch.distinguished_by(state[:, 0]).distinguished_by(state[:, 1:])
    keyed = replace(keyed, head_keys=random.integers(2, size=len(batch.scored)))
    layouts = [pack(keyed, share=True, rank=rank, ranks=ranks) for rank in range(ranks)]
    check_results(layouts, wanted(*tensors))

    described = np.column_stack([batch.tokens, state])
    pasts = [described[a:c].tobytes() for a, b in pairwise(batch.bounds) for c in range(a + 1, b + 1)]
    inputs = [(pasts[token], key) for token, key in zip(batch.scored, keyed.head_keys, strict=True)]
    for meanings, indices in (pasts, layouts[0].packed_index), (inputs, layouts[0].results):
        assert len(set(meanings)) == len(set(indices)) == len(set(zip(meanings, indices, strict=True)))
    assert keyed.digest() != batch.digest()


def test_the_example_in_pack_s_docstring():
    sequences = torch.tensor([[5, 6, 7, 0], [5, 6, 8, 9], [4, 3, 0, 0]])
    layout = pack(read_batch(sequences, sequences > 0), share=True)
    fields = vars(layout) | vars(layout.segments) | layout.segments.tree._asdict()
    stated = re.findall(r"^ +(\w+) +([-\d |]+)$", pack.__doc__, re.M) + re.findall(
        r"`(\w+)`(?: is)?\s+\[(.*?)]", pack.__doc__
    )
    assert len(stated) == 9
    for name, numbers in stated:
        assert fields[name].reshape(-1).tolist() == [int(n) for n in re.findall(r"-?\d+", numbers)], name


def partitioned(lengths, ranks, key_work):
    batch = read_batch(torch.zeros(1, sum(lengths), dtype=torch.long), packed_seq_lens=lengths)
    with mock.patch.object(partition, "_KEY_WORK", key_work):
        return [pack(batch, rank=rank, ranks=ranks) for rank in range(ranks)]


def pairs(layout):
    return ((layout.position_ids + 0.5) * layout.multiplicity).sum()


def slowest(layouts):
    return max(pairs(layout) + partition._KEY_WORK / 2 * len(layout.segments.kv_indices) for layout in layouts)


@given(st.lists(st.integers(500, 30_000), min_size=1, max_size=12), st.sampled_from([2, 3, 8]))
def test_zigzag_evens_out_tokens_and_work(lengths, ranks):
    by_pairs, by_time = partitioned(lengths, ranks, 0), partitioned(lengths, ranks, partition._KEY_WORK)
    for layouts in by_pairs, by_time:
        assert np.ptp([layout.multiplicity.sum() for layout in layouts]) <= 1
    assert max(map(pairs, by_pairs)) < 1.05 * np.mean(list(map(pairs, by_pairs)))
    assert slowest(by_time) <= slowest(by_pairs) + partition._KEY_WORK / 2  # a filler is one more key


def test_a_rank_that_reads_more_keys_gets_fewer_pairs():
    lengths = [32_768, 16_384, 12_000, 9000, 7000, 5000, 4096, 3000, 2500, 2048, 1500, 1000]
    assert slowest(partitioned(lengths, 8, partition._KEY_WORK)) < 0.99 * slowest(partitioned(lengths, 8, 0))


def test_one_sample_gives_each_rank_a_late_and_an_early_chunk():
    chunks = np.arange(4096).reshape(8, 512)
    for rank, layout in enumerate(partitioned([4096], 4, 0)):
        order = [7 - rank, rank] if rank < 3 else [3, 4]  # the last rank's two chunks meet
        assert np.array_equal(layout.position_ids[layout.multiplicity == 1], chunks[order].reshape(-1))
