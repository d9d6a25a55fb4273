"""Add the linked files from outside docs/ to the site, so that one link works there and in a checkout."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")


def on_files(files, config):
    examples = [path for path in (ROOT / "examples").rglob("*") if path.suffix in (".py", ".toml", ".sh")]
    for path in [*examples, *(ROOT / name for name in PAGES)]:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, **_):
    return markdown.replace("](docs/" if page.file.src_uri in PAGES else "](../", "](")
