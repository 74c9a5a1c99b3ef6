"""One variant of a study, built on a machine that did not run its quantize stage."""

import tempfile
from dataclasses import replace
from typing import Any

from evalkit.core.errors import StageError
from evalkit.models.defaults import resolve
from evalkit.run import Run
from evalkit.stages.prepare.stage import Preparation
from evalkit.study import Study


def build_variant(study: Study, name: str) -> dict[str, Any]:
    """Its entry for a manifest. The conversion is not checked again: compare the entry's hash instead."""
    lineup = resolve(study)
    alone = lineup.study.model_copy(update={"variants": [lineup.study.variant(name)]})
    with tempfile.TemporaryDirectory() as folder:
        preparation = Preparation(replace(lineup, study=alone), Run(folder), {})
        preparation.fetch()
        row = preparation.build(check=False).iloc[0]
        if row["status"] != "ok":
            raise StageError(row["error"])
        return dict(preparation.run.manifest["variants"][name])
