"""Deciding whether a folder belongs to this recipe. Another recipe's folder is never written to."""

import os
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from data_prep.inputs import (
    find_files,
    format_of,
    has_same_content,
    is_paperwork,
    is_untouched,
    list_files,
    seeded_order,
)
from data_prep.manifest import (
    MANIFEST,
    RULES,
    SPLITS,
    TASK,
    TOKENIZER,
    Manifest,
    Source,
    TokenizerRecord,
    read_manifest,
)
from data_prep.migrations import (
    as_read_today,
    made_with_this_file,
    passed_over_then,
    rules_changed_for,
    with_every_format,
)
from data_prep.plan import Plan, Workspace, choose_task_bytes, first_documents
from data_prep.pretrained_vocabulary import resolve_vocabulary
from data_prep.recipe import LATER_SETTINGS, Recipe
from data_prep.rows import is_conversation
from data_prep.shards import size_problem
from data_prep.tokenizer import is_hub_name, load_tokenizer, tokenizer_hash
from data_prep.vocabulary import Vocabulary
from looped_common.errors import UserError
from looped_common.files import is_visible, write_text
from looped_common.progress import note
from looped_common.settings import flatten


class Claim:
    """Checks a recipe against its `out` folder. Revisions that the folder has pinned are not looked up again."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.folder, self.workspace = recipe, recipe.out, Workspace(recipe.out)
        self._resolved: dict[bool, tuple[Vocabulary, TokenizerRecord]] = {}
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder}: is a file; --out takes a folder")
        if self.workspace.is_foreign():
            raise UserError(f"{self.workspace.root}: holds files that Looped did not write; choose another --out")

    def complete(self) -> Manifest | None:
        """The manifest, if the folder already holds all that the recipe asks for."""
        manifest = self._manifest()
        if manifest is None or not is_visible(self.folder / TOKENIZER) or not manifest.has_its_task(self.folder):
            return None
        return None if any(size_problem(self.folder, shard) for shard in manifest.shards) else manifest

    def saved_plan(self) -> Plan | None:
        """The folder's plan, unless it has none or the input files have changed under it."""
        plan = self.workspace.plan()
        if plan is None:
            return None
        self._check(plan)
        if plan.rules < RULES and rules_changed_for(plan.settings, plan.candidates):
            return None  # its finished tasks would have other targets than the rest
        if self.recipe.dataset:
            return plan
        if plan.candidates == self._local_files and all(map(is_untouched, plan.source.files)):
            return plan
        # With the same patterns, a change means that the input was fixed. Other patterns must find the same text.
        read_all = not plan.has_more_files
        if plan.patterns != self._patterns and (difference := self._input_difference(plan.source, read_all)):
            self._refuse(difference)
        return None

    def new_plan(self) -> Plan:
        """A plan with no files yet. Tasks whose input is unchanged keep their receipts from an earlier plan."""
        recipe, damaged = self.recipe, self._manifest()
        if damaged:
            note(f"{self.folder}: a file is missing or cut short, so the data is made again")
        earlier = damaged or self.workspace.plan()
        if not earlier and recipe.kind not in ("answers", "ids"):
            self._resolve(recipe.kind == "messages")  # a wrong tokenizer should not wait for the Hub's listing
        source, size = Source(), None
        if recipe.dataset:
            from data_prep.hub import list_dataset

            revision, names = list_dataset(recipe, (damaged and damaged.revision) or recipe.revision)
            source = Source(dataset=recipe.dataset, requested_revision=recipe.revision, revision=revision)
            names = self._in_order(names)
        else:
            names, source.passed_over = self._local_files, [Path(name).name for name in self._passed_over]
            size = sum(Path(name).stat().st_size for name in names if Path(name).exists())
        first = first_documents(source, recipe, names)
        has_conversations = recipe.kind == "messages" or any(map(is_conversation, first))
        if not earlier:
            vocabulary, record = self._resolve(has_conversations)
            self._check_vacant(record)
        elif bool(earlier.tokenizer.chat) != has_conversations or (has_conversations and earlier.rules < RULES):
            vocabulary, record = self._resolve_again(earlier.tokenizer, has_conversations)
        else:
            vocabulary, record = self.vocabulary(earlier.tokenizer), earlier.tokenizer
        plan = Plan(
            settings=recipe.defining_settings(),
            tokenizer=record,
            source=source,
            patterns=self._patterns,
            candidates=names,
            task_bytes=choose_task_bytes(recipe, size),
            has_labelled_ids=recipe.kind == "ids" and ("labels_column" in recipe.columns or dict in map(type, first)),
            rules=RULES,
        )
        write_text(self.folder / TOKENIZER, vocabulary.tokenizer.to_str())
        self.workspace.save("plan", plan)
        (self.folder / MANIFEST).unlink(missing_ok=True)
        return plan

    def vocabulary(self, record: TokenizerRecord) -> Vocabulary:
        known = [vocabulary for vocabulary, found in self._resolved.values() if found.hash == record.hash]
        if known:
            return Vocabulary.of_record(known[0].tokenizer, record)
        if (path := self.folder / TOKENIZER).exists():
            if (stored := Vocabulary.of_record(load_tokenizer(path), record)).hash != record.hash:
                raise UserError(f"{path}: was altered; delete it and run the command again")
            return stored
        vocabulary, found = self._resolve_again(record, bool(record.chat))
        if found.hash != record.hash:
            self._refuse(f"another version of the tokenizer {record.name}")
        return Vocabulary.of_record(vocabulary.tokenizer, record)

    def _manifest(self) -> Manifest | None:
        if not is_visible(self.folder / MANIFEST):
            return None
        manifest = read_manifest(self.folder)
        self._check(manifest)
        read_all = self._has_read_all(manifest)
        if not self.recipe.dataset and (difference := self._input_difference(manifest.source, read_all)):
            self._refuse(difference)
        if (known := manifest.source.passed_over) is None:
            known = passed_over_then(self._passed_over, manifest, self.folder)
        self._refuse_unread([name for name in self._passed_over if Path(name).name not in known])
        return manifest

    def _check(self, made: Plan | Manifest) -> None:
        recipe, settings = self.recipe, flatten(made.settings)
        wanted = dict.fromkeys(key for key in settings if key.partition(".")[0] in LATER_SETTINGS)
        for key, value in (wanted | flatten(recipe.defining_settings())).items():
            if settings.get(key) != value:
                self._refuse(f"{key} {settings.get(key)}, not {value}")
        if recipe.dataset and recipe.revision not in (made.source.requested_revision, made.source.revision):
            self._refuse(f"revision {made.source.revision}, not {recipe.revision}")
        self._check_vocabulary(made)

    def _check_vocabulary(self, made: Plan | Manifest) -> None:
        recipe, record = self.recipe, made.tokenizer
        is_pinned = (
            is_hub_name(recipe.tokenizer)
            and recipe.tokenizer == record.name
            and recipe.tokenizer_revision in (record.requested_revision, record.revision)
        )
        eos_token, starts_with_bos = recipe.eos_token or record.eos_token, bool(recipe.bos)
        if not is_pinned:
            now, is_older = self._resolve(bool(record.chat))[1], made.rules < RULES
            if now.hash != record.hash and not (is_older and made_with_this_file(record, recipe.tokenizer)):
                self._refuse(f"another tokenizer ({record.name}, as it was then)")
            if now.chat and record.chat and not now.chat.renders_as(as_read_today(record.chat, now.chat, made.rules)):
                self._refuse("another chat template")
            eos_token, starts_with_bos = eos_token if is_older else now.eos_token, now.starts_with_bos
        if eos_token != record.eos_token:
            self._refuse(f"eos_token {record.eos_token}, not {eos_token}")
        if starts_with_bos != record.starts_with_bos:
            self._refuse(f"bos {record.starts_with_bos}, not {starts_with_bos}")

    def _input_difference(self, source: Source, read_all: bool) -> str | None:
        names, files = self._local_files, source.files
        if len(names) < len(files) or (read_all and len(names) > len(files)):
            return f"{len(files)} input file(s), not {len(names)}"
        for name, file in zip(names, files, strict=False):
            if not has_same_content(name, file):
                return f"an earlier version of {name}" if name == file.name else f"{file.name}, not {name}"
        return None

    def _check_vacant(self, record: TokenizerRecord) -> None:
        taken = [split for split in SPLITS if any((self.folder / split).glob("*"))]
        taken += [TASK] if self.recipe.generator and (self.folder / TASK).exists() else []
        tokenizer = self.folder / TOKENIZER
        if tokenizer.exists() and tokenizer_hash(tokenizer) != record.hash:
            taken.append(TOKENIZER)
        if taken:
            problem = f"already holds {taken[0]}, and no {MANIFEST} says what that is"
            raise UserError(f"{self.folder}: {problem}; choose another --out, or delete the folder")

    def _refuse(self, difference: str) -> NoReturn:
        problem = f"holds data from a different recipe, made with {difference}"
        raise UserError(f"{self.folder}: {problem}; choose another --out or data.path, or delete the folder")

    def _refuse_unread(self, added: list[str]) -> None:
        if added:
            raise UserError(
                f"{added[0]}: was added after {self.folder} was made, but would not be read, as its format or split "
                "is not that of the other files; name it in `input` and choose another --out, or move it away"
            )

    def _resolve(self, has_conversations: bool) -> tuple[Vocabulary, TokenizerRecord]:
        if has_conversations not in self._resolved:
            self._resolved[has_conversations] = resolve_vocabulary(self.recipe, has_conversations)
        return self._resolved[has_conversations]

    def _resolve_again(self, record: TokenizerRecord, has_conversations: bool) -> tuple[Vocabulary, TokenizerRecord]:
        """At the pinned commit, wherever the Hub's branch has moved since."""
        revision = record.revision or self.recipe.tokenizer_revision
        pinned = self.recipe.model_copy(update={"tokenizer_revision": revision, "eos_token": record.eos_token})
        vocabulary, found = resolve_vocabulary(pinned, has_conversations)
        return vocabulary, found.model_copy(update={"requested_revision": record.requested_revision})

    def _in_order(self, names: list[str]) -> list[str]:
        return seeded_order(names, self.recipe.seed) if self.recipe.tokens and names else names

    @cached_property
    def _local_files(self) -> list[str]:
        recipe = self.recipe
        chosen = find_files(recipe.input, self.folder, recipe.subset, recipe.split)
        names, earlier = self._in_order(chosen), self._earlier_names()
        if earlier and [Path(name).name for name in names[: len(earlier)]] != earlier:
            mixed = self._in_order(with_every_format(chosen, recipe.input, self.folder))
            return mixed if [Path(name).name for name in mixed[: len(earlier)]] == earlier else names
        return names

    def _earlier_names(self) -> list[str]:
        """The names of the folder's input files, if an earlier release began or made the folder."""
        made = read_manifest(self.folder) if (self.folder / MANIFEST).exists() else self.workspace.plan()
        if made is None or made.source.passed_over is not None:
            return []
        names = made.candidates if isinstance(made, Plan) else [file.name for file in made.source.files]
        return [Path(name).name for name in names]

    @cached_property
    def _passed_over(self) -> list[str]:
        """The files in the input that could hold text, but are not read."""
        if self.recipe.dataset:
            return []
        taken, files = set(self._local_files), list_files(self.recipe.input, self.folder)
        return [name for name in files if name not in taken and format_of(name) and not is_paperwork(name)]

    def _has_read_all(self, manifest: Manifest) -> bool:
        wanted = self.recipe.train_tokens_wanted
        return wanted is None or manifest.train.tokens < wanted

    @property
    def _patterns(self) -> list[str]:
        return [os.path.normpath(Path(pattern).expanduser().absolute()) for pattern in self.recipe.input]
