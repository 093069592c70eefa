"""`Context` methods that label a thread's jobs and cancel jobs by their labels."""

from collections.abc import Callable

from oop_engine.runtime.scheduler.context_state import ContextState

_JOB_GROUP_PROPERTY = "spark.jobGroup.id"
_JOB_TAGS_PROPERTY = "spark.job.tags"


def _parse_job_tags(properties: dict[str, str]) -> set[str]:
    return set(filter(None, properties.get(_JOB_TAGS_PROPERTY, "").split(",")))


class JobGroupMixin:
    """The `Context` methods for local properties, job groups, job tags and cancellation."""

    _state: ContextState

    def setLocalProperty(self, key: str, value: str | None) -> None:
        if value is None:
            self._state.thread_local.properties.pop(key, None)
        else:
            self._state.thread_local.properties[key] = value

    def getLocalProperty(self, key: str) -> str | None:
        return self._state.thread_local.properties.get(key)

    def setJobDescription(self, value: str | None) -> None:
        self.setLocalProperty("spark.job.description", value)

    def setInterruptOnCancel(self, interruptOnCancel: bool) -> None:
        self.setLocalProperty("spark.job.interruptOnCancel", str(interruptOnCancel).lower())

    def setJobGroup(self, groupId: str, description: str, interruptOnCancel: bool = False) -> None:
        self.setLocalProperty(_JOB_GROUP_PROPERTY, groupId)
        self.setJobDescription(description)
        self.setInterruptOnCancel(interruptOnCancel)

    def getJobTags(self) -> set[str]:
        return _parse_job_tags(self._state.thread_local.properties)

    def addJobTag(self, tag: str) -> None:
        if not tag or "," in tag:
            raise ValueError(f"tag must be non-empty and contain no comma, got {tag!r}")
        self.setLocalProperty(_JOB_TAGS_PROPERTY, ",".join(self.getJobTags() | {tag}))

    def removeJobTag(self, tag: str) -> None:
        self.setLocalProperty(_JOB_TAGS_PROPERTY, ",".join(self.getJobTags() - {tag}) or None)

    def clearJobTags(self) -> None:
        self.setLocalProperty(_JOB_TAGS_PROPERTY, None)

    def cancelAllJobs(self) -> None:
        self._cancel_jobs(lambda properties: True)

    def cancelJobGroup(self, groupId: str) -> None:
        self._cancel_jobs(lambda properties: properties.get(_JOB_GROUP_PROPERTY) == groupId)

    def cancelJobsWithTag(self, tag: str) -> None:
        self._cancel_jobs(lambda properties: tag in _parse_job_tags(properties))

    def _cancel_jobs(self, predicate: Callable[[dict[str, str]], bool]) -> None:
        for job in list(self._state.active_jobs):
            job.is_cancelled |= predicate(job.properties)
