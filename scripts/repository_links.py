"""An MkDocs hook for links that leave docs/: they work in a clone, and the site names the file."""

import logging
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UPWARD_LINK = re.compile(r"\[([^\]]+)\]\((\.\./[^)#]+)[^)]*\)")
log = logging.getLogger("mkdocs.hooks")


def on_page_markdown(markdown: str, *, page, config, **_) -> str:
    def name_the_file(link: re.Match) -> str:
        target = (Path(page.file.abs_src_path).parent / link[2]).resolve()
        if target.is_relative_to(Path(config.docs_dir).resolve()):
            return link[0]
        if not target.exists():
            log.warning("%s links to %s, which does not exist.", page.file.src_uri, link[2])
        return f"{link[1]} (`{target.relative_to(ROOT).as_posix()}`)"

    return UPWARD_LINK.sub(name_the_file, markdown)
