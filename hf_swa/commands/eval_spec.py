"""What an evaluation asks of every model, from the options."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..console import say
from ..data import shipped
from ..data.corpus import prose
from ..data.files import Data
from ..data.prompts import encode, has_chat_format, is_chat_model
from ..data.seen import Seen
from ..data.tasks import TASKS, USER_TASKS, Case, Design, whole_words
from ..data.traffic import Limits, Prompt, read_prompts
from ..errors import InputError
from ..evaluation.grid import Grid
from ..evaluation.perplexity import piece_size
from ..evaluation.rivals import NAMES
from ..hub.source import ModelSource
from ..planning.footprint import Footprint, kv_shape, stored_dtype
from ..spec.layers import all_full
from ..spec.pattern import Pattern
from ..spec.serving import ARCHITECTURES, Card
from .job import Job
from .options import Options, refuse_unknown
from .output import as_json
from .patterns import Variant

LONGEST = 2**22
SEGMENTS = 4  # of the longest length, for the perplexity
SPOT_CHECKS = ("many-shot", "key-value")  # kinds of task that training never practises
NEW_TOKENS, MOST_PROMPTS = 64, 100
CARD_MEMORY = 80 * 2**30
HARNESS_OPTIONS = ("limit", "num_fewshot", "apply_chat_template", "fewshot_as_multiturn", "system_instruction")


class EvalSpec:
    """Making it checks the options, and does no long work."""

    def __init__(self, job: Job, base: ModelSource) -> None:
        self.job, options, tokenizer = job, job.options, base.tokenizer
        sources = [base, job.source, *(variant.source for variant in job.variants)]
        self.base, self.samples = base, options.samples or job.effort.samples
        self.spot_samples = options.samples or max(self.samples // 2, min(self.samples, 4))
        self.has_own_variant = job.patches or base is not job.source
        self.count = self.has_own_variant + len(job.variants)  # of variants
        for name in ("fail_under", "prompts"):
            if getattr(options, name) is not None and not self.count:
                raise InputError(
                    f"{name} compares with the unpatched model; give a --window, a pattern or a checkpoint"
                )
        if options.prompts == "":
            raise InputError("prompts must name a file, a folder or a dataset, and is empty")
        if not options.prompts and (options.max_new_tokens or options.max_prompts):
            raise InputError("max_new_tokens and max_prompts apply to your own prompts; give --prompts")
        seen = job.seen(*sources) if job.data or options.prompts else Seen()
        if job.data:
            job.data = job.data.without(seen)
        vocabulary = tokenizer.get_vocab()
        if other := next((each for each in sources if each.tokenizer.get_vocab() != vocabulary), None):
            raise InputError(f"{base.path} has another tokenizer than {other.path}, so they cannot be compared")
        if options.apply_chat_template and not has_chat_format(tokenizer):
            raise InputError(f"apply_chat_template needs a chat template, and {base.name} has none")
        if options.apply_chat_template and options.tasks and not tokenizer.chat_template:
            raise InputError("lm-eval needs a chat template as text, and a mistral_common tokenizer has none")
        context = min(source.context for source in sources)
        unit = max(job.start.window, 64)
        self.lengths = options.lengths or sorted({min(unit * times, context) for times in (2, 4, 8, 16)})
        if job.space and not options.lengths:
            self.lengths = [n for part in (8, 4, 2) if (n := job.space.length // part) >= 128] + [job.space.length]
        elif not options.lengths:
            self.lengths[-1] = max(self.lengths[-1], min(2 * job.unaffected, context))
        if self.lengths[-1] > LONGEST:
            raise InputError(f"lengths must be at most {LONGEST:,}, got {self.lengths[-1]:,}")
        self.longest = max((length for length in self.lengths if length <= context), default=self.lengths[0])
        job.check_length("the longest of lengths", self.longest, context)
        # The first predictions, which the perplexity leaves out. They are the same for all of a search's candidates.
        self.skipped = max(job.space.windows) + job.space.sinks if job.space else job.unaffected
        self.design = design_of(options, tokenizer, job.start.window, job.cases)
        self.tasks = task_names(options, self.design, job.command)
        self.chat = is_chat_model(tokenizer) if options.apply_chat_template is None else options.apply_chat_template
        self.grid = Grid(tokenizer, self.design, self.chat, options.seed, self.lengths[0])
        if not self.grid.fits("multikey", self.lengths[0] if options.lengths else self.longest):
            raise InputError(f"a length of {self.lengths[0]} tokens is too short to hold a needle and its question")
        if self.tasks[0] in USER_TASKS and not self.grid.fits(self.tasks[0], self.longest):
            raise InputError(f"your {self.tasks[0]} cannot fit in {self.longest} tokens; give longer --lengths")
        is_default = job.command == "convert" and self.tasks == ["multikey"] and not options.needle_tasks
        self.spot_checks = [task for task in SPOT_CHECKS if is_default and self.grid.fits(task, self.longest)]
        self.rivals = rivals_of(base) if self.count and options.rivals is not False else []
        self.prompts = self._read_prompts(options.prompts, context, seen) if options.prompts else []
        held_out = len(prose(job.data.held_out, tokenizer)) if job.data else 0
        self.on_data = held_out > self.skipped + 1
        if job.data and not self.on_data:
            reason = f"{options.data} has only {held_out:,} held-out tokens that were not used in training"
            if job.command != "convert":
                raise InputError(f"{reason}, and the window takes {job.unaffected + 2:,}; evaluate on other text")
            say(f"{reason}, so the evaluation uses {shipped.NAME}.")
        self.shipped = None if self.on_data else shipped.ShippedText(tokenizer)
        if (options.stream_length or 0) > held_out:
            raise InputError(f"stream_length needs that many held-out tokens of --data, and there are {held_out:,}")
        self.max_length = options.max_length or min(max(self.longest, 8192), context)
        if self.max_length > context:
            raise InputError(f"max_length must be within the model's context ({context}), got {self.max_length}")
        if options.tasks:
            from ..evaluation.harness import Harness

            self.harness = Harness(options.tasks, tokenizer, options.include_path, options.task_metadata or {})
            self.harness.check(self.max_length, options.num_fewshot)
        self.card = card_of(job)
        job.identity |= {  # files count by their content, or by their size and date
            "questions": _hashed(job.cases) if job.cases else None,
            "prompts": _hashed([prompt[1:] for prompt in self.prompts]) if self.prompts else None,
            "variants": [[source.fingerprint(), repr(pattern)] for _, source, pattern in job.variants] or None,
            "base": None if base is job.source else [base.path, base.fingerprint()],
            "include_path": self._digest(Path(options.include_path)) if options.include_path else None,
            "tasks": [*options.tasks, self.harness.digest()] if options.tasks else None,
        }

    def _read_prompts(self, name: str, context: int, seen: Seen) -> list[Prompt]:
        """The options that describe --data describe the prompts too, unless those are another file."""
        options = self.job.options
        data = Data(name, exclude=self.job.output.path)
        if options.data is None or Path(options.data).resolve() == Path(name).resolve():
            data = data._replace(column=options.column, config=options.data_config, split=options.data_split)
        limits = Limits(context, options.max_new_tokens or NEW_TOKENS, options.max_prompts or MOST_PROMPTS)
        return read_prompts(data, self.base.tokenizer, self.chat, limits, seen, options.seed)

    @cached_property
    def text(self) -> list[int]:
        """To hide facts in."""
        if self.shipped:
            return self.shipped.prose()
        assert self.job.data
        return prose(self.job.data.held_out, self.base.tokenizer).tolist()

    @cached_property
    def pieces(self) -> list[int]:
        """For the perplexity."""
        size = piece_size(self.base.tokenizer, self.longest)
        return self.shipped.pieces(size, SEGMENTS) if self.shipped else self.text

    @cached_property
    def text_digest(self) -> str:
        return hashlib.sha256(np.array(self.text + self.pieces, np.int32).tobytes()).hexdigest()

    def _digest(self, folder: Path) -> str:
        """Of the tasks' definitions and code. Their documents are in the harness's own digest."""
        out = self.job.output.path.absolute()
        files = (path for path in sorted(folder.absolute().rglob("*")) if out not in path.parents and path.is_file())
        texts = (path for path in files if path.suffix in ("", ".yaml", ".yml", ".py") and path.stat().st_size < 2**24)
        return hashlib.sha256(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in texts)).hexdigest()

    def workload(self) -> dict[str, Any]:
        job, options = self.job, self.job.options
        if not job.processes.is_main or ((job.output.path / "results.json").exists() and not job.changed):
            return {}
        sources = [self.base, *[job.source] * self.has_own_variant, *(variant.source for variant in job.variants)]

        def passes(tasks: list[str]) -> float:
            return sum((TASKS | USER_TASKS)[task].passes for task in tasks)

        spot = self.spot_samples * passes(self.spot_checks)
        rival = spot + self.spot_samples * passes(self.tasks) + SEGMENTS
        sizes = [prompt.most_tokens for prompt in self.prompts]
        return {
            "sides": tuple(source.config for source in sources),
            "lengths": tuple(self.lengths),
            "readings": self.samples * passes(self.tasks),
            "passes": (
                (self.longest, len(sources) * spot + len(self.rivals) * rival),
                *((size, len(sources) + len(self.rivals) + 1) for size in sizes),
            ),
            "decoded": sum(prompt.room for prompt in self.prompts if not prompt.reply),
            "prompt_length": max(sizes, default=0),
            "text_length": max(len(self.text), len(self.pieces)),
            "stream_length": options.stream_length,
            "max_length": self.max_length * bool(options.tasks),
            "task_batch_size": options.task_batch_size or 1,
        }

    def settings(self) -> dict[str, Any]:
        options, design = self.job.options, self.design
        harness = {name: getattr(options, name) for name in (*HARNESS_OPTIONS, "task_metadata") if options.tasks}
        return harness | {
            "text": "held-out text from --data" if self.on_data else shipped.NAME,
            "needle_tasks": self.tasks + self.spot_checks,
            "spot_checks": self.spot_checks,
            "spot_samples": self.spot_samples if self.spot_checks or self.rivals else None,
            "max_new_tokens": options.max_new_tokens or NEW_TOKENS if self.prompts else None,
            "questions_in_file": len(design.documents) or None,
            "lengths": self.lengths,
            "depths": list(design.depths),
            "prompts": "terse" if self.grid.wording.terse else "chat template" if self.chat else "plain text",
            "distractors": design.distractors,
            "hops": design.hops,
            "hop_distance": design.hop_distance or f"{design.window // 2}, or less in short texts",
            **{name: getattr(options, name) for name in ("needle", "question", "answer")},
            "threshold": options.threshold or 0.9,
            "seed": options.seed,
        }


def _hashed(value: Any) -> str:
    return hashlib.sha256(as_json(value)).hexdigest()


def card_of(job: Job) -> Card | None:
    """What a conversion would be served on. Unless it is asked for, a model that vLLM does not serve has none."""
    options, config = job.options, job.source.config
    if job.command != "convert" or not (options.card_memory or options.ranks or config.model_type in ARCHITECTURES):
        return None
    card = Card(options.card_memory or CARD_MEMORY, options.ranks or 1, Footprint(config, stored_dtype(config)).weights)
    card.requests(kv_shape(job.source.spec, config), config.model_type, job.start, 1)  # refuses what cannot be served
    return card


def rivals_of(base: ModelSource) -> list[Variant]:
    """The model with every head full and rounded, in each format that it takes."""
    layers = base.known_spec.layers if base.known_spec else ()
    return [
        Variant(name, base, all_full(Pattern(1, 0, kv_dtype=kv_dtype), layers))
        for kv_dtype, name in NAMES.items()
        if layers and (kv_dtype != "int4" or all(layer.takes_int4 for layer in layers))
    ]


def design_of(options: Options, tokenizer: Any, window: int, documents: list[Case]) -> Design:
    own = [(text or "").strip() for text in (options.needle, options.question, options.answer)]
    if (options.needle, options.question, options.answer) != (None,) * 3 and not all(own):
        raise InputError("give needle, question and answer together, none of them empty")
    least = max(len(encode(tokenizer, line)) for line in (" VAR QZXJV = VAR QZXJV.", " Bruno walked to the bathroom."))
    if (options.hop_distance or least) < least:
        raise InputError(f"hop_distance must be at least {least}, the tokens of one statement")
    count = options.depths or 5
    return Design(
        depths=tuple(round(index / (count - 1), 4) for index in range(count)),
        distractors=4 if options.distractors is None else options.distractors,
        hops=options.hops or 2,
        hop_distance=options.hop_distance,
        window=window,
        words=whole_words(list(tokenizer.get_vocab())),
        needle=Case(*own) if all(own) else None,
        documents=documents,
    )


def task_names(options: Options, design: Design, command: str) -> list[str]:
    """The user's own tasks come first, and so give the headline."""
    own = ["needle"] * bool(design.needle) + ["documents"] * bool(design.documents)
    names = [name.lower().replace("_", "-") for name in options.needle_tasks or []]
    refuse_unknown(names, ["all", *TASKS, *own], "there is no needle task")
    if "all" in names or not (names or own or command == "convert"):
        names = list(TASKS)
    return list(dict.fromkeys(own + (names or ["multikey"])))
