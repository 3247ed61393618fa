create view tensors as
select
    v.id, v.rank, v.step, v.op, v.slot, v.origin, named.role, named.name, v.dtype, v.shape, v.device,
    s.min, s.max, s.mean, s.std, s.mean_abs, s.l2, s.nan, s.pos_inf, s.neg_inf, s.zeros, s.negatives, s.near_limit,
    case when not v.transposed then s.hash end as hash,
    s.data is not null as stored, v.note, v.sources, v.strides, v.storage, v."offset"
from "values" v
left join scans s on s.rank = v.rank and s.id = v.scan
left join (
    select rank, value, arg_min(role, coalesce(after, -1)) as role, arg_min(name, coalesce(after, -1)) as name
    from marks where role in ('parameter', 'buffer', 'gradient', 'state', 'value') group by rank, value
) named on named.rank = v.rank and named.value = v.id;

create view inputs as
select rank, id as op, generate_subscripts(inputs, 1) - 1 as slot, unnest(inputs) as tensor from ops;
