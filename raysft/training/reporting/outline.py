"""The table that `raysft train` prints before the first step: what the run will draw from each source."""

from raysft.console import counted
from raysft.loading.mixing import forecast
from raysft.training.spec import RunSpec


def outline_run(spec: RunSpec) -> str:
    plan = spec.plan()
    draws = forecast(plan.sources, spec.global_batch, spec.steps, plan.mix_by)
    total_packs = sum(draw.packs for draw in draws)
    width = max(len("source"), *(len(draw.name) for draw in draws))
    lines = [
        f"{counted(spec.steps, 'step')} of {counted(spec.global_batch, 'pack')}; "
        f"an epoch is {counted(plan.steps_per_epoch, 'step')}.",
        f"{'source':<{width}}  {'share':>6} {'packs':>11} {'tokens':>15} {'trained':>15} {'epochs':>8}",
    ]
    for draw in draws:
        lines.append(
            f"{draw.name:<{width}}  {draw.packs / total_packs:>6.1%} {draw.packs:>11,} {draw.tokens:>15,} "
            f"{draw.trained_tokens:>15,} {draw.epochs:>8.2f}"
        )
    return "\n".join(lines)
