"""Run an lm-eval task with and without a window.

usage: python lm_eval_before_after.py [MODEL [TASK [FOLDER_OF_YOUR_TASKS]]]
"""

import sys

import hf_swa

given = dict(enumerate(sys.argv))
model, task = given.get(1, "HuggingFaceTB/SmolLM2-135M"), given.get(2, "wikitext")
results = hf_swa.evaluate(
    model, out="report", window=128, tasks=[task], include_path=given.get(3), limit=10, needle_tasks="multikey"
)
before, after = (results[side]["tasks"][task] for side in ("before", "after"))
for name, metric in after["metrics"].items():
    print(f"{name}: {before['metrics'][name]['value']:.4g} before, {metric['value']:.4g} after")
print(f"{after['longer_than_window']} of {after['samples']} samples reach past the window; see report/report.html")
