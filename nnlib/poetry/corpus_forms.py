"""A model's `tunes.json` file: the forms and modern rhymes that are learned only from the training corpus."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnlib._utils.files import write_atomically
from nnlib.poetry.forms import Form
from nnlib.poetry.rhyme_books import ANY_TONE, get_modern_rhyme
from nnlib.poetry.verse import Clause, get_line_endings, is_line_end, parse_poem

MIN_POEM_COUNT = 3  # the minimum poem count of a form, which must also match 5% of its tune's poems
MIN_REDUPLICATION_COUNT = 5  # the minimum corpus count for a reduplication, such as 萧萧, to be allowed
# The minimum fraction of poems in which two lines have the same modern rhyme, for the lines to be clustered.
# The chance level is about 0.1.
MIN_RHYME_AGREEMENT = 0.25

NON_TUNE_TITLES = {"失调名", "乐语"}  # the titles of poems with an unknown tune, and of ceremonial speeches
MISPRINTS = {"人娇": "殢人娇", "大": "大酺", "一翦梅": "一剪梅"}
#: Tune aliases that do not occur in the corpus titles, which have the format "alias・tune".
OTHER_NAMES = {
    "念奴娇": "大江东去 百字令 酹江月 湘月",
    "蝶恋花": "鹊踏枝 凤栖梧 黄金缕 卷珠帘",
    "忆江南": "望江南 梦江南 江南好",
    "江城子": "江神子 村意远",
    "浣溪沙": "浣溪纱 小庭花",
    "菩萨蛮": "子夜歌 重叠金",
    "水调歌头": "元会曲 台城游",
    "鹧鸪天": "思越人 半死桐",
    "摸鱼儿": "买陂塘 迈陂塘 摸鱼子",
    "减字木兰花": "减兰",
    "卜算子": "百尺楼 眉峰碧",
    "清平乐": "忆萝月 醉东风",
    "青玉案": "横塘路",
    "相见欢": "秋夜月 上西楼",
    "渔歌子": "渔父歌",
    "西江月": "白蘋香",
    "满江红": "上江虹",
    "沁园春": "寿星明",
    "一剪梅": "一翦梅 腊梅香",
}


def parse_tune_names(title: str) -> list[str]:
    """Return the tune names in `title`, with the canonical name last. Ignore a subtitle after a space or `·`."""
    return [MISPRINTS.get(name, name) for name in re.split(r"[\s·]", title)[0].split("・")]


class CorpusForm(NamedTuple):
    """One form of a tune. `groups` contains the rhyme group number of each line, or 0 for an unrhymed line."""

    lengths: list[int]
    marks: list[str]
    groups: list[int]

    def to_form(self, name: str) -> Form:
        """Convert to a `Form` named `name`, with `ANY_TONE` at every index."""
        form = Form(name, self.lengths, self.marks, ANY_TONE * sum(self.lengths), [])
        line_ends = [end for end, mark in zip(form.clause_ends, self.marks, strict=True) if is_line_end(mark)]
        return form._replace(rhyme_sets=group_line_endings(line_ends, self.groups))


class CorpusTune(NamedTuple):
    """A tune's most frequent `title`, its `forms` in descending order of frequency, and its weight for each rhyme."""

    title: str
    poem_count: int
    forms: list[CorpusForm]
    rhymes: dict[str, float]

    def find_form(self, clauses: list[Clause]) -> CorpusForm | None:
        """Return the form that matches the clause lengths and line count of `clauses`, or None."""
        shape = [len(clause.text) for clause in clauses], len(get_line_endings(clauses))
        return next((form for form in self.forms if (form.lengths, len(form.groups)) == shape), None)


def group_line_endings[End](ends: list[End], groups: list[int]) -> list[list[End]]:
    """Group `ends` by their rhyme group numbers in `groups`, omitting group 0 (unrhymed lines)."""
    return [
        [end for end, other in zip(ends, groups, strict=True) if other == group] for group in sorted({*groups} - {0})
    ]


def _cluster_rhymes(endings: list[list[str]]) -> list[int]:
    """Cluster the line indices by the frequency of equal modern rhymes in `endings`, which has one list per poem."""
    from scipy.cluster.hierarchy import fcluster, linkage  # imported lazily, because only training uses clustering
    from scipy.spatial.distance import pdist

    if len(endings[0]) < 2:
        return [0] * len(endings[0])
    rhymes = np.unique([[str(get_modern_rhyme(end)) for end in ends] for ends in endings], return_inverse=True)[1]
    # A pseudo-count of one poem in which all lines agree prevents a small sample from splitting a rhyme.
    distances = pdist(rhymes.reshape(len(endings), -1).T, "hamming") * len(endings) / (len(endings) + 1)
    clusters = fcluster(linkage(distances, "average"), 1 - MIN_RHYME_AGREEMENT, "distance").tolist()
    shared = [cluster for cluster in dict.fromkeys(clusters) if clusters.count(cluster) > 1]
    return [shared.index(cluster) + 1 if cluster in shared else 0 for cluster in clusters]


def _learn_forms(poems: list[list[Clause]]) -> list[CorpusForm]:
    shapes = [tuple((len(text), mark.strip()) for text, mark in clauses) for clauses in poems]
    outlines = [(sum(len(text) for text, _ in clauses), len(get_line_endings(clauses))) for clauses in poems]
    forms = []
    for shape, count in Counter(shapes).most_common():
        outline = outlines[shapes.index(shape)]
        is_clean = shape and is_line_end(shape[-1][1]) and all(len(mark) == 1 for _, mark in shape)
        if is_clean and count >= max(MIN_POEM_COUNT, len(poems) / 20):
            # Poems that differ only in clause boundaries within lines have the same rhyme scheme.
            endings = [
                get_line_endings(clauses) for clauses, other in zip(poems, outlines, strict=True) if other == outline
            ]
            lengths, marks = zip(*shape, strict=True)
            forms.append(CorpusForm(list(lengths), list(marks), _cluster_rhymes(endings)))
    return forms


class CorpusTunes(NamedTuple):
    """A corpus's tunes in descending order of frequency, aliases, attested rhyme characters and reduplications."""

    by_name: dict[str, CorpusTune]
    other_names: dict[str, str]
    rhyme_characters: dict[str, str]
    reduplicated_characters: str

    @classmethod
    def from_poems(cls, poems: list[str]) -> "CorpusTunes":
        titles: dict[str, Counter[str]] = defaultdict(Counter)
        texts = defaultdict(list)
        other_names: dict[str, str] = {}
        for title, clauses in map(parse_poem, poems):
            *others, name = parse_tune_names(title)
            titles[name][title] += 1
            texts[name].append(clauses)
            other_names |= dict.fromkeys(others, name)
        other_names |= {other: name for name, others in OTHER_NAMES.items() for other in others.split()}

        by_name = {}
        partners: dict[str, Counter[str | None]] = defaultdict(Counter)
        for name in sorted(texts.keys() - NON_TUNE_TITLES, key=lambda name: (-len(texts[name]), name)):
            tune = CorpusTune(titles[name].most_common(1)[0][0], len(texts[name]), _learn_forms(texts[name]), {})
            for clauses in texts[name]:
                form = tune.find_form(clauses)
                for ends in group_line_endings(get_line_endings(clauses), form.groups) if form else ():
                    rhymes = Counter(map(get_modern_rhyme, ends))
                    for end in ends:
                        partners[end] += rhymes - Counter([get_modern_rhyme(end)])
                    rhyme, count = rhymes.most_common(1)[0]
                    if rhyme:  # the weight increases with the fraction of `ends` that have the modern `rhyme`
                        tune.rhymes[rhyme] = round(tune.rhymes.get(rhyme, 0) + (count / len(ends)) ** 4, 3)
            if tune.forms:
                by_name[name] = tune

        # A character is attested if it most frequently rhymes with characters of the same modern rhyme.
        # For example, 还 (modern hái, but huán in verse) is not attested.
        rhyming: dict[str, str] = defaultdict(str)
        for end, rhymes in sorted(partners.items()):
            if (rhyme := get_modern_rhyme(end)) and rhymes[rhyme] == max(rhymes.values()):
                rhyming[rhyme] += end
        other_names = {other: name for other, name in other_names.items() if name in by_name}
        doubled = Counter(re.findall(r"(\w)\1", "\n".join(poems)))
        doubling = "".join(
            sorted(character for character, count in doubled.items() if count >= MIN_REDUPLICATION_COUNT)
        )
        return cls(by_name, other_names, dict(rhyming), doubling)

    def merge(self, other: "CorpusTunes") -> "CorpusTunes":
        """Return a copy of `self`, extended with the tunes of `other` whose names are not in `self`."""
        new_tunes = {name: tune for name, tune in other.by_name.items() if name not in self.by_name | self.other_names}
        return self._replace(by_name=self.by_name | new_tunes, other_names=other.other_names | self.other_names)

    def save(self, path: Path) -> None:
        write_atomically(path, [json.dumps(self, ensure_ascii=False, separators=(",", ":")).encode(), b"\n"])

    @classmethod
    def load(cls, path: Path) -> "CorpusTunes":
        try:
            records, *rest = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
        tunes = {name: CorpusTune(*record) for name, record in records.items()}
        return cls(
            {name: t._replace(forms=[CorpusForm(*form) for form in t.forms]) for name, t in tunes.items()}, *rest
        )
