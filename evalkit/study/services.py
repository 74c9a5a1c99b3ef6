"""Several services under one bill. Each is an ordinary study, to which the whole gives its traffic."""

from typing import TYPE_CHECKING, Any

from pydantic import Field, model_validator

from evalkit.core.errors import suggest
from evalkit.study.fields import Name, Settings
from evalkit.study.workload import Workload

if TYPE_CHECKING:
    from evalkit.study.settings import Study

MOST_SERVICES, MOST_LINKS, MOST_CALLS = 20, 8, 20
INHERITED = ("machine", "offers", "price_lists", "device", "speed", "confirm", "availability", "growth", "routing",
             "max_utilization", "seed", "early_stop", "trust_remote_code", "llama_cpp_source")  # fmt: skip
_IMPOSED = ("report", "self_hosted_only")
_OF_THE_WHOLE = ("name", "services", "chain", "share_machines", "workload", "slo", "keep")
ARRIVALS = ("rate", "peak", "hours_per_week", "log", "columns", "date_order", "time_unit", "bulk", "scale")
_LENGTHS = ("input_tokens", "output_tokens", "shared_prefix")


class Link(Settings):
    service: Name
    calls: float = Field(1, gt=0, le=MOST_CALLS)  # for each user request
    parallel: bool = False

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"service": given}


def calls_of(study: "Study", name: str) -> float:
    return sum(link.calls for link in study.chain if link.service == name)


def _has_lengths(content: dict[str, Any]) -> bool:
    return any(key in content.get("workload", {}) for key in (*_LENGTHS, "prompts", "lengths"))


def check_whole(study: "Study") -> None:
    given, workload = study.dump(), study.workload
    if key := next((key for key in given if key not in (*INHERITED, *_IMPOSED, *_OF_THE_WHOLE)), None):
        raise ValueError(f"'{key}' belongs in one of the 'services'.")
    for link in (link for link in study.chain if link.service not in study.services):
        raise ValueError(
            f"chain: there is no service '{link.service}'. {suggest(link.service, study.services)}"
        )
    if len({name.lower() for name in study.services}) < len(study.services):
        raise ValueError("services: two names differ only in their case. Rename one.")
    if not study.chain:
        if key := next((key for key in ("workload", "slo") if given.get(key)), None):
            raise ValueError(f"'{key}' is that of the 'chain'. Give the chain, or put it in each service.")
        return
    if not (workload.rate_rps or workload.log or workload.bulk):
        raise ValueError("'chain' needs a 'workload', with a 'rate', a 'log' or a 'bulk' job.")
    last = study.chain[-1].service
    allowed = ARRIVALS if _has_lengths(study.services[last]) else (*ARRIVALS, *_LENGTHS)
    if key := next((key for key in given["workload"] if key not in allowed), None):
        raise ValueError(
            f"workload.{key}: each service has its own lengths. Put it in services.{last}.workload."
        )


def service_content(study: "Study", name: str, resolved: Workload | None = None) -> dict[str, Any]:
    """Its study, as it would be written. `resolved` is its workload with the defaults that its model brings.

    The whole's token counts, typed or logged, are those of the last in the chain, unless that has its own.
    """
    whole, own = study.dump(), study.services[name]
    content = {key: whole[key] for key in INHERITED if key in whole} | own | {"name": name}
    if "offers" not in own and "offers" in whole and "variants" in own:
        names = {None, *(variant["name"] for variant in own["variants"])}
        content["offers"] = [offer for offer in whole["offers"] if offer.get("variant") in names]
    content |= {"report": whole["report"]} if not study.report.texts else {}
    content |= {"self_hosted_only": True} if study.self_hosted_only else {}
    if not (calls := calls_of(study, name)):
        return content
    workload = {key: value for key, value in own.get("workload", {}).items() if key not in ARRIVALS}
    is_last = name == study.chain[-1].service
    timed_on_a_set = bool(workload.get("prompts") or (resolved and resolved.prompts))
    takes_lengths = is_last and not (_has_lengths(own) or timed_on_a_set)
    workload |= {key: value for key, value in whole["workload"].items() if takes_lengths or key in ARRIVALS}
    if study.workload.log and not takes_lengths:
        tokenless = resolved and resolved.lengths == "none"
        workload.setdefault("lengths", "none" if tokenless else "prompts" if timed_on_a_set else "typed")
    content["workload"] = workload | ({"scale": study.workload.scale * calls} if calls != 1 else {})
    slo = {
        key: value
        for key, value in whole.get("slo", {}).items()
        if key == "error_rate" or (is_last and "tpot" in key)
    }
    return content | ({"slo": slo | own.get("slo", {})} if slo else {})
