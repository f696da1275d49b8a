"""A preset holds the settings of another system. They are defaults, which a recipe's own keys override."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "open-llama": {"max_length": 1024, "special_tokens": "allow"},
    "verdict-zh": {
        "verdict": {
            "accept": "<v>接受</v><|im_end|>",
            "reject": "<v>拒绝</v><|im_end|>",
            "rewrites": [
                (
                    "已有推理步骤在0至100内打分并在<v></v>中给出分数，例如<v>1</v>",
                    "已有推理步骤选择接受或拒绝，并在<v></v>中给出选择，例如<v>接受</v>",
                )
            ],
        },
    },
}
