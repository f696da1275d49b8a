"""Sharing numbers between the ranks of a run. A process that has no process group is the only rank."""

import torch
import torch.distributed as dist

_NO_PACK = -1


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def gather_rows(numbers: list[float], device: torch.device) -> torch.Tensor:
    """Return a table on the CPU with a row for each rank. Every rank calls this, with equally many numbers."""
    row = torch.tensor(numbers, dtype=torch.float64, device=device)
    if not dist.is_initialized():
        return row[None].cpu()
    rows = [torch.empty_like(row) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, row)
    return torch.stack(rows).cpu()


def gather_step(
    numbers: dict[str, float], pack_ids: list[int], *, most_packs: int, device: torch.device
) -> tuple[dict[str, torch.Tensor], list[list[int]]]:
    """Return every rank's value of each of a step's numbers, and every rank's pack ids.

    They travel together, so that a step costs one collective call. `most_packs` is the most that any rank can have.
    Every rank must give the same keys, in the same order.
    """
    padding = [_NO_PACK] * (most_packs - len(pack_ids))
    table = gather_rows([*numbers.values(), *pack_ids, *padding], device)
    columns = {name: table[:, index] for index, name in enumerate(numbers)}
    packs_by_rank = []
    for padded_ids in table[:, len(numbers) :].tolist():
        packs_by_rank.append([int(pack_id) for pack_id in padded_ids if pack_id != _NO_PACK])
    return columns, packs_by_rank
