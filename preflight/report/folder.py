"""A report folder. Its top holds the newest run, and `earlier/` a folder for each run that has made way.

Files are only ever created under a free name, or renamed, so no link is followed and no report is overwritten.
The order of runs comes from who moved whom, since clocks step and differ.
"""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from preflight.model.errors import BadInput
from preflight.model.frozen import frozen
from preflight.model.report import EARLIER, RANK_FILE, START_FILE, SUMMARY_FILE, RankReport, Summary
from preflight.report import html
from preflight.report.reader import Damaged, read_report
from preflight.report.summary import Report, at_once, same_run

Render = Callable[[Summary], str]

_PAGE = "report.html"
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def file_safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:80]


def run_name(report: Report) -> str:
    """Of its folder in `earlier/`. A task that never met a leader is a run to itself."""
    return f"run-{file_safe(report.instance or f'{report.started_at:.3f}')}"


def has_made_way(folder: Path, name: str) -> bool:
    return any((folder / EARLIER / name).glob("*.json"))


def spare_folders(folder: Path, earlier: Report, user: object) -> list[Path]:
    """Where a user's run goes if it cannot move `earlier` out of the way, and where `preflight report` looks for it."""
    places = [*Path(os.path.abspath(folder)).parents][:2]
    return [place / f"preflight-{user}-after-{run_name(earlier)}" for place in (*places, Path("/tmp"))]


def _read(path: Path) -> Report | None:
    try:
        return read_report(path, Summary) if path.name == SUMMARY_FILE else read_report(path, RankReport)
    except (Damaged, BadInput):
        return None


def _rename_unless_taken(old: Path | str, new: Path | str, folder: int | None = None) -> bool:
    """Unlike a rename, a link never replaces."""
    try:
        os.link(old, new, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
    except OSError:  # The name is taken, or this filesystem has no hard links.
        with contextlib.suppress(FileNotFoundError):
            os.lstat(new, dir_fd=folder)
            return False
        os.rename(old, new, src_dir_fd=folder, dst_dir_fd=folder)
    else:
        os.unlink(old, dir_fd=folder)
    return True


@frozen
class ReportFolder:
    """One task's use of a folder. Every method may raise OSError, or hang with the filesystem."""

    path: Path
    start: RankReport
    """Stands for this task until it has written its reports, and for good if it is killed."""
    keep_earlier: bool

    @property
    def _start_file(self) -> Path:
        return self.path / f"task-{self.start.rank}.started"

    @property
    def _log_file(self) -> Path:
        return self.path / f"task-{self.start.rank}.{file_safe(self.start.host)}.log"

    def claim(self) -> "ReportFolder":
        """Mark the run as started. Returns the folder to use, which is a spare one if this is another user's."""
        try:
            self._begin()
        except OSError:
            earlier = _read(self.path / SUMMARY_FILE) or _read(self.path / f"rank-{self.start.rank}.json")
            for path in spare_folders(self.path, earlier, os.geteuid()) if earlier else []:
                with contextlib.suppress(OSError):
                    path.mkdir(exist_ok=True)
                    if path.lstat().st_uid == os.geteuid():
                        return ReportFolder(path, self.start, self.keep_earlier)._begin()
            raise
        return self

    def _begin(self) -> "ReportFolder":
        self._make()
        task, own = self.start.rank, self.path / f"rank-{self.start.rank}.json"
        killed, last, summary = _read(self._start_file), _read(own), _read(self.path / SUMMARY_FILE)
        # A failure may be this very job's, if this task is late. A pass, or task 0's own file, cannot be.
        if summary and (task == 0 or summary.verdict == "pass"):
            self._move_summary()
        if last and (task == 0 or last.verdict == "pass"):
            self._move(own, last)
        self._move(self._log_file, killed or last)
        self._move(self._start_file, killed)
        self._create(self._start_file, self.start.model_dump_json(indent=1))
        return self

    def _make(self) -> None:
        """A user's own link to a scratch disk is followed. One that another user has put in the way is not."""
        for path in (self.path.parent, self.path):
            if path.is_symlink() and path.lstat().st_uid not in (0, os.geteuid()):
                raise OSError(errno.ELOOP, f"{path} is another user's symbolic link")
        self.path.mkdir(parents=True, exist_ok=True)

    def open_log(self) -> int:
        return os.open(self._log_file, _NEW, 0o666)

    def write(self, reports: list[RankReport], summary: Summary | None, render: Render = html.page) -> None:
        """The rank files come first: under SIGTERM there may be little time. Only the leader has a `summary`."""
        self._make()
        for report in reports:
            self._write_rank(report)
        if summary:
            self._write_summary(summary, render)
        elif reports and not reports[0].instance and os.path.lexists(self.path / SUMMARY_FILE):
            # No leader may come to replace it, and it would pass for this run's.
            other = _read(self.path / SUMMARY_FILE)
            if not other or has_made_way(self.path, run_name(other)) or not same_run(other, reports[0]):
                self._move_summary()
        self.release()

    def release(self) -> None:
        if _read(self._start_file) == self.start:
            self._start_file.unlink(missing_ok=True)

    def _write_rank(self, report: RankReport) -> None:
        path, text = self.path / f"rank-{report.rank}.json", report.model_dump_json(indent=1)
        while not self._create(path, text):
            if (other := _read(path)) and at_once(other, report):  # A second claimant to the rank.
                path = self.path / f"rank-{report.rank}.{file_safe(report.host)}.{os.getpid()}.json"
                self._move(path, _read(path))
            else:
                self._move(path, other)

    def _write_summary(self, summary: Summary, render: Render) -> None:
        while not self._create(self.path / SUMMARY_FILE, summary.model_dump_json(indent=1)):
            self._move_summary()
        for name in os.listdir(self.path):  # What no task of this run will move: a larger run's, a second claimant's.
            rank, start = RANK_FILE.fullmatch(name), START_FILE.fullmatch(name)
            if start and int(start[1]) >= self.start.world_size:
                self._move(self.path / name, _read(self.path / name))
            elif rank and (rank[2] or int(rank[1]) >= summary.world_size):
                other = _read(self.path / name)
                if other and not same_run(other, summary):
                    self._move(self.path / name, other)
        page = render(summary)
        while not self._create(self.path / _PAGE, page):
            self._move(self.path / _PAGE, None)

    def _move_summary(self) -> None:
        summary = _read(self.path / SUMMARY_FILE)
        for name in (SUMMARY_FILE, _PAGE):
            self._move(self.path / name, summary)

    def _create(self, path: Path, text: str) -> bool:
        """The file appears whole or not at all. Returns False if the name is taken."""
        draft = self.path / f".{os.urandom(8).hex()}.tmp"
        try:
            with open(os.open(draft, _NEW, 0o666), "w", encoding="utf-8") as file:
                file.write(text + "\n")
            return _rename_unless_taken(draft, path)
        finally:
            draft.unlink(missing_ok=True)

    def _move(self, path: Path, run: Report | None) -> None:
        """Out of the way, to the other files of its run."""
        if not os.path.lexists(path):
            return
        with contextlib.suppress(FileNotFoundError):  # Another task was quicker.
            if not self.keep_earlier:
                path.unlink()
                return
            with self._earlier(run_name(run) if run else "unknown") as target:
                # First to a name of its own: another task may have moved the file, and a third put a new one there.
                unique = f"{path.stem}.{os.urandom(8).hex()}{path.suffix}"
                os.rename(path, unique, dst_dir_fd=target)
                _rename_unless_taken(unique, path.name, target)

    @contextlib.contextmanager
    def _earlier(self, run: str) -> Iterator[int]:
        with contextlib.ExitStack() as opened:
            folder = os.open(self.path, os.O_PATH)
            opened.callback(os.close, folder)
            for name in (EARLIER, run):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                opened.callback(os.close, folder)
            yield folder


def overwrite(path: Path, text: str) -> None:
    """In place, for a file that is a mount. A link, a pipe or a device is left alone."""
    with open(
        os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, 0o666), "wb"
    ) as file:
        facts = os.fstat(file.fileno())
        if stat.S_ISREG(facts.st_mode) and facts.st_nlink <= 1:
            file.truncate()
            file.write(text.encode())
