"""The catalog of 钦定词谱 tunes and regulated shi forms, with lookup by name."""

import difflib
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from nnlib._utils.validation import check_int
from nnlib.poetry.corpus_forms import CorpusTunes, parse_tune_names
from nnlib.poetry.forms import Form, build_regulated_forms
from nnlib.poetry.rhyme_books import read_data_file
from nnlib.poetry.verse import IDEOGRAPHS, to_simplified

#: A tune's first form in 钦定词谱 is the default, unless another form's poem count is greater by about this factor.
_STANDARD_FORM_WEIGHT = 4
#: For each regulated form, its line length, its line count and its full name.
_REGULATED_FORMS = {
    "五绝": (5, 4, "五言绝句"),
    "七绝": (7, 4, "七言绝句"),
    "五律": (5, 8, "五言律诗"),
    "七律": (7, 8, "七言律诗"),
}


class Tune(NamedTuple):
    """A tune or a regulated form. `poem_counts` contains the number of training poems for each form in `forms`."""

    name: str
    forms: Sequence[Form]
    poem_counts: Sequence[int]

    def select_forms(self, variant: int | None = None) -> list[Form]:
        """Return the form with the 1-based number `variant`, or all forms, default first, if `variant` is None."""
        if variant is not None:
            return [self.forms[check_int(f"variant of {self.name}", variant, maximum=len(self.forms)) - 1]]
        weights = [max(_STANDARD_FORM_WEIGHT * (self.poem_counts[0] - 1), 0) + 1, *self.poem_counts[1:]]
        order = sorted(range(len(self.forms)), key=lambda index: -weights[index])
        return [self.forms[index] for index in order]


class Catalog(NamedTuple):
    """The `tunes` by canonical name, and `other_names`, which maps each alias to a canonical name."""

    tunes: dict[str, Tune]
    other_names: dict[str, str]

    def add_corpus_tunes(self, corpus: CorpusTunes, is_preferred: bool) -> "Catalog":
        """Return a catalog extended with the tunes of `corpus`.

        If `is_preferred` is true, the tunes of `corpus` replace existing tunes with the same name.
        """
        tunes = dict(self.tunes)
        for name, corpus_tune in corpus.by_name.items():
            if is_preferred or name not in tunes:
                forms = [form.to_form(name) for form in corpus_tune.forms]
                tunes[name] = Tune(name, forms, [corpus_tune.poem_count, *[0] * (len(forms) - 1)])
        if not is_preferred:
            return Catalog(tunes, corpus.other_names | self.other_names)
        tunes = {name: tune for name, tune in tunes.items() if name in corpus.by_name or name not in corpus.other_names}
        return Catalog(tunes, self.other_names | corpus.other_names)

    def match_title(self, title: str) -> Tune | None:
        """Return the tune of a title such as 《念奴娇·赤壁怀古》, in simplified or traditional characters."""
        return self._match_exact_title(title) or self._match_exact_title(to_simplified(title))

    def _match_exact_title(self, title: str) -> Tune | None:
        title = (re.findall("[《【](.+?)[》】]", title) or [title])[0].strip()
        first_word = re.findall(f"[{IDEOGRAPHS}]+", title)[:1]
        for name in [title, *reversed(parse_tune_names(title)), *first_word]:
            if tune := self.tunes.get(name) or self.tunes.get(self.other_names.get(name, "")):
                return tune
        return None

    def find_tune(self, title: str) -> Tune:
        """Return the tune of `title`, or raise an error that lists the most similar names."""
        if not isinstance(title, str):
            raise TypeError(f"tune must be a name such as 蝶恋花, but is {title!r}.")
        if tune := self.match_title(title):
            return tune
        query = to_simplified(title)[:20]
        names = [*self.tunes, *self.other_names]
        nearest = difflib.get_close_matches(query, names, n=5, cutoff=0.2) or names[:5]
        raise ValueError(
            f"The tune {title[:40]} is not among the {len(self.tunes)} known. Nearest: {' '.join(nearest)}"
        )


def build_regulated_tunes() -> dict[str, Tune]:
    return {
        name: Tune(name, build_regulated_forms(name, line_length, line_count), [0] * 4)
        for name, (line_length, line_count, _) in _REGULATED_FORMS.items()
    }


@cache
def load_catalog() -> Catalog:
    """Return the bundled catalog, which `catalog_learning` builds."""
    form_records, tune_records, other_names = read_data_file("catalog")
    forms = [Form(*record) for record in form_records]
    tunes = {name: Tune(name, [forms[index] for index in indices], counts) for name, indices, counts in tune_records}
    other_names |= {alias: name for name, (*_, alias) in _REGULATED_FORMS.items()}
    return Catalog(tunes | build_regulated_tunes(), other_names)
