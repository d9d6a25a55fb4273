"""Files with images, as EasyR1, verl and Hugging Face's datasets write them."""

import base64
import io
import json
from types import SimpleNamespace

import datasets
import numpy as np
import PIL.Image
import pytest
from vision_models import noise

from spa_rl.cli import main
from spa_rl.cli.checking import check_file
from spa_rl.config.model import ModelConfig
from spa_rl.config.tasks import TaskConfig
from spa_rl.data.episode import Episode, Turn, read_episodes, write_episodes
from spa_rl.data.experts import plain_dialogue, read_experts
from spa_rl.data.images import Image, as_png, content_of, images_in
from spa_rl.envs.verifiable.task_files import read_tasks
from spa_rl.models.vision import Vision
from spa_rl.rollout.endpoint import _in_parts
from spa_rl.rollout.engine import Request
from spa_rl.rollout.journal import Journal
from spa_rl.runtime.errors import UserError

ONE, TWO = as_png(noise(8, 8)), as_png(noise(8, 12))
PROBLEMS = ["<image>Find x.", "What is 1 + 1?", "Is <image> like <image>?"]
SHOWN = [[ONE], [], [TWO, ONE]]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_with(entry):
    return [
        {"problem": text, "answer": "2", "images": [entry(data) for data in own]}
        for text, own in zip(PROBLEMS, SHOWN, strict=True)
    ]


def shown_in(path, **settings):
    tasks = read_tasks([path], settings=TaskConfig(**settings))
    return [[image.data for image in images_in([task.prompt[-1].content], task.shown_images)] for task in tasks]


@pytest.fixture
def saved(tmp_path):
    """Saves an image, and gives its path from the folder."""
    (tmp_path / "my images").mkdir()

    def save(data):
        (tmp_path / (name := f"my images/{len(data)}.png")).write_bytes(data)
        return name

    return save


def test_every_way_to_name_an_image_gives_the_same_tasks(tmp_path, saved):
    entries = [
        saved,
        lambda data: saved(data).replace("/", "\\"),
        lambda data: str(tmp_path / saved(data)),
        lambda data: {"image": (tmp_path / saved(data)).as_uri()},
        lambda data: {"bytes": None, "path": saved(data)},
        lambda data: "data:image/png;base64," + base64.b64encode(data).decode(),
    ]
    for entry in entries:
        assert shown_in(write_lines(tmp_path / "tasks.jsonl", rows_with(entry))) == SHOWN
    elsewhere = write_lines(tmp_path / "my images" / "tasks.jsonl", rows_with(saved))
    assert shown_in(elsewhere, image_folder=tmp_path) == SHOWN


def test_parquet_and_arrow_from_datasets_in_both_schemas(tmp_path):
    rows = rows_with(lambda data: {"bytes": data, "path": None})
    easyr1 = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    easyr1.to_parquet(tmp_path / "easyr1.parquet")
    easyr1.save_to_disk(tmp_path / "arrow")
    verl = [
        {"prompt": [{"role": "user", "content": row["problem"]}], "images": row["images"] or None}
        | {"data_source": "hiyouga/geometry3k", "ability": "math", "reward_model": {"ground_truth": "2"}}
        for row in rows
    ]
    datasets.Dataset.from_list(verl).to_parquet(tmp_path / "verl.parquet")
    for name in ("converted.parquet", "converted.jsonl"):
        main(["data", "convert", str(tmp_path / "easyr1.parquet"), "--out", str(tmp_path / name)])
    for name in ("easyr1.parquet", "arrow", "verl.parquet", "converted.parquet", "converted.jsonl"):
        assert shown_in(tmp_path / name) == SHOWN


@pytest.mark.parametrize(
    ("problem", "images", "message"),
    [
        ("<image><image>", ["good.png"], "it has 1 images, and 2 <image> marks"),
        ("Find x.", ["good.png"], "it has 1 images, and 0 <image> marks"),
        ("<image>", None, "it has 0 images, and 1 <image> marks"),
        ("<image>", ["gone.png"], "its image 1 is not at .*gone.png"),
        ("<image><image>", ["good.png", "cut.png"], "its image 2 cannot be read"),
        ("<image>", ["tasks.jsonl"], "its image 1 is none of PNG"),
        ("<image>", ["huge.png"], "its image 1 has 40 by 40 pixels, more than tasks.largest_image"),
        ("<image>", ["strip.png"], "its image 1 has 300 by 1 pixels, too thin"),
        ("<image>", ["http://127.0.0.1:9/a.png"], "its image 1 is the address .* nothing is fetched"),
        ("<image>", [7], "its image 1 is neither bytes"),
    ],
)
def test_a_bad_row_is_named(tmp_path, problem, images, message):
    files = {"good": ONE, "cut": ONE[:100], "huge": as_png(noise(40, 40)), "strip": as_png(noise(300, 1))}
    for name, data in files.items():
        (tmp_path / f"{name}.png").write_bytes(data)
    good = {"problem": "<image>", "answer": "2", "images": ["good.png"]}
    path = write_lines(tmp_path / "tasks.jsonl", [good, good | {"problem": problem, "images": images}])
    with pytest.raises(UserError, match=f"record 2: {message}"):
        shown_in(path, largest_image=1000)
    assert len(read_tasks([path], True, TaskConfig(largest_image=1000))) == 1


def test_a_mark_is_text_only_in_a_file_with_no_image(tmp_path, saved):
    text = {"problem": "What does SVG's <image> do?", "answer": "2"}
    assert "<image>" in read_tasks([write_lines(tmp_path / "text.jsonl", [text])])[0].prompt[-1].content
    with pytest.raises(UserError, match="record 1: its text has marks for images, but it has no images"):
        read_tasks([write_lines(tmp_path / "mixed.jsonl", [text, *rows_with(saved)])], skip_bad=True)


def test_check_counts_a_folder_and_passes_over_its_image_files(tmp_path, saved):
    write_lines(tmp_path / "train.jsonl", rows_with(saved))
    (tmp_path / "LICENSE").write_text("MIT")
    assert check_file(tmp_path, False, None).items() >= {"tasks": 3, "with_images": 2, "images": 3}.items()


def test_an_image_is_seen_as_a_viewer_shows_it():
    def seen(picture, kind="PNG", **options):
        picture.save(stream := io.BytesIO(), kind, **options)
        return Image.of(stream.getvalue()).open()

    assert seen(PIL.Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)
    assert seen(PIL.Image.fromarray(np.full((2, 2), 257 * 100, np.uint16))).getpixel((0, 0)) == (100, 100, 100)
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    assert seen(noise(8, 4), "JPEG", exif=turned).size == (4, 8)


def test_an_observation_takes_an_image_in_any_form_and_refuses_the_rest(tmp_path):
    (tmp_path / "one.png").write_bytes(ONE)
    forms = (noise(8, 8), np.asarray(noise(8, 8)), ONE, tmp_path / "one.png")
    assert {content_of(["See ", form]) for form in forms} == {f"See {Image.of(ONE).mark}"}
    for wrong in (None, 3, [], {"a": 1}, np.zeros((2, 2, 3)), b"text"):
        with pytest.raises(ValueError, match="as an image"):
            content_of(wrong)


def test_an_endpoint_gets_images_as_parts_of_the_message():
    page = content_of([ONE, "or", TWO])
    request = Request(0, [], 1, frozenset(), 0, 0, images=list(page.images.values()))
    parts = _in_parts({"role": "user", "content": page}, request)["content"]
    urls = [f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in (ONE, TWO)]
    assert [part.get("text") or part["image_url"]["url"] for part in parts] == [urls[0], "or", urls[1]]


def dialogue(text, **columns):
    return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "A mug."}], **columns}


@pytest.mark.parametrize("column", ["image", "images", "videos"])
def test_dialogues_whose_images_have_no_mark_are_refused(tmp_path, column):
    path = write_lines(tmp_path / "noted.jsonl", [dialogue("What is it?", **{column: "https://shop.test/mug.jpg"})] * 2)
    with pytest.raises(UserError, match="it has videos" if column == "videos" else "1 images, and 0 <image> marks"):
        list(read_experts(path, plain_dialogue))


@pytest.mark.parametrize("unmarked", [1, 2])
def test_among_dialogues_with_marks_one_without_is_named(tmp_path, unmarked):
    (tmp_path / "one.png").write_bytes(ONE)
    rows = [dialogue("What is it?" if number == unmarked else "<image>", image="one.png") for number in (1, 2)]
    with pytest.raises(UserError, match=rf"(record|line) {unmarked}\b.*marks"):
        list(read_experts(write_lines(tmp_path / "mixed.jsonl", rows), plain_dialogue))


def test_episodes_keep_their_images_in_files_journals_and_exports(tmp_path):
    page = content_of([ONE, "or", TWO, ONE])
    episode = Episode(task=0, turns=[Turn(observation=page, reply="a")], outcome=1.0, images=page.images)
    write_episodes(tmp_path, [episode, episode])
    assert len(list((tmp_path / "images").iterdir())) == 2
    list(Journal(tmp_path).keep([episode]))
    main(["data", "export", str(tmp_path / "episodes.jsonl"), "--out", str(tmp_path / "export.jsonl")])
    as_experts = [next(read_experts(tmp_path / name, plain_dialogue)) for name in ("episodes.jsonl", "export.jsonl")]
    for again in (read_episodes(tmp_path)[0], Journal(tmp_path).read()[0], *as_experts):
        assert [image.data for image in again.images_shown] == [ONE, TWO, ONE]

    next((tmp_path / "images").iterdir()).unlink()
    with pytest.raises(UserError, match="not in the images folder"):
        assert read_episodes(tmp_path)[0].images_shown


def test_broken_exif_is_ignored_and_a_float_tiff_keeps_its_greys(data):
    assert Image.of(data / "faults" / "image-broken-exif.png").open().mode == "RGB"
    PIL.Image.new("F", (4, 4), 0.5).save(stream := io.BytesIO(), "TIFF")
    assert Image.of(stream.getvalue()).open().getpixel((0, 0)) == (127, 127, 127)


@pytest.mark.parametrize(("box", "size"), [((0, 100, 640, 102), (640, 4)), ((5, 5, 5, 5), (1, 1))])
def test_a_thin_crop_is_padded(box, size):
    [image] = content_of([PIL.Image.new("RGB", (640, 480), "teal").crop(box)]).images.values()
    assert image.open().size == size


def test_scaling_makes_no_strip_too_thin(data):
    vision = SimpleNamespace(_settings=ModelConfig(max_pixels=50_000))
    size = Vision.fitted(vision, Image.of(data / "faults" / "image-thin-after-scaling.png")).size
    assert max(size) <= 200 * min(size)
