"""Inputs for calibration, and others that it never saw: crops of photographs, and passages."""

from importlib.resources import files
from typing import Any

import numpy as np

Samples = dict[str, Any]
"""An array for each input, with one more leading axis than the input has."""

_PIXELS, _TOKENS = 224, 128
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CENTRED = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_SKLEARN, _SKIMAGE = "sklearn.datasets.images", "skimage.data"
_SEEN_PHOTOGRAPHS = (
    (_SKLEARN, "china.jpg"),
    (_SKIMAGE, "astronaut.png"),
    (_SKIMAGE, "coffee.png"),
    (_SKIMAGE, "rocket.jpg"),
    (_SKIMAGE, "ihc.png"),
    (_SKIMAGE, "coins.png"),
    (_SKIMAGE, "grass.png"),
)
_UNSEEN_PHOTOGRAPHS = (
    (_SKLEARN, "flower.jpg"),
    (_SKIMAGE, "chelsea.png"),
    (_SKIMAGE, "motorcycle_left.png"),
    (_SKIMAGE, "camera.png"),
)
# Written by a language model for this benchmark. Every third one is kept from calibration.
_SENTENCES = """\
The ferry leaves at half past six, unless the fog has closed the harbour.
Please send the signed contract to our office before the end of March.
A spoonful of vinegar keeps poached eggs from falling apart.
Nobody could explain why the backup had been empty for three weeks.
The committee voted 7 to 2 against widening the road.
How long does it take to walk from the station to the museum?
Young octopuses drift near the surface before they settle on the sea floor.
I returned the headphones because the left side stopped working after a day.
Interest rates stayed at 4.25 percent, and the markets hardly moved.
She tuned the cello, opened the window, and began to play.
The patient reported a dry cough and a mild fever, but no chest pain.
Our goalkeeper saved two penalties in the second half!
Glaciers carved these valleys long before anyone farmed them.
To reset the router, hold the small button for ten seconds.
The novel follows three sisters who inherit a failing vineyard.
Is breakfast included in the price of a double room?
Heavy rain is expected in the north on Thursday, with gales along the coast.
A prime number has exactly two divisors.
The tenant must give two months' notice in writing.
My grandfather repaired clocks, and never owned a watch.
Wheat prices rose sharply after the poor harvest.
The compiler warned about an unused variable on line 212.
What a dull film: I left before the end.
Bees tell each other where the flowers are by dancing.
The bridge was finished in 1894, four years later than planned.
Add the onions, lower the heat, and stir until they turn golden.
Students may borrow up to twelve books at a time.
The telescope found water vapour around a distant star.
Thanks for your help yesterday; the parcel has now arrived.
Two lanes of the motorway are closed after a lorry lost its load.
He learned Portuguese from the radio while working nights at a bakery.
The battery lasts about nine hours, or five with the screen at its brightest.
Prune apple trees in winter, when the branches are bare.
The judge adjourned the hearing until a translator could be found.
Can I change my flight without paying a fee?
The gallery's new wing holds textiles from West Africa.
Copper conducts heat far better than steel does.
Our quarterly sales fell by a tenth, mostly because of late deliveries.
The children built a dam of stones and watched the stream go round it.
Take one tablet twice a day with food.
The election will be held on the first Sunday in October.
This is the best noodle soup that I have had in years.
An index makes queries faster and writes slower.
Wolves returned to the region after an absence of a century.
Why does the moon look larger near the horizon?
The choir rehearses on Tuesdays in the old school hall.
Passengers with heavy luggage should use the lift at platform four.
After the storm, the whole village turned out to clear the beach.
""".splitlines()


def photographs(
    name: str,
    count: int,
    *,
    unseen: bool,
    scaling: tuple[Any, Any] = IMAGENET,
    pixels: int = _PIXELS,
) -> Samples:
    """Random square crops for the input `name`. `scaling` is each colour's mean and deviation."""
    from PIL import Image

    sources = _UNSEEN_PHOTOGRAPHS if unseen else _SEEN_PHOTOGRAPHS
    random, crops = np.random.default_rng(2026), []
    for number in range(count):
        package, file = sources[number % len(sources)]
        with files(package).joinpath(file).open("rb") as stream:
            image = Image.open(stream).convert("RGB")
        side = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in image.size)
        crop = image.resize((pixels, pixels), box=(left, top, left + side, top + side))
        crops.append((np.asarray(crop) / 255 - scaling[0]) / scaling[1])
    return {name: np.ascontiguousarray(np.stack(crops).transpose(0, 3, 1, 2)[:, None], np.float32)}


def sentences(*, unseen: bool) -> list[str]:
    return [each for n, each in enumerate(_SENTENCES) if (n % 3 == 0) == unseen]


def passages(repository: str, count: int, *, unseen: bool) -> Samples:
    """One to nine sentences each, in the tokens of a model on the hub, padded to one length."""
    from transformers import AutoTokenizer

    random, pool = np.random.default_rng(2026), sentences(unseen=unseen)
    lengths = random.integers(1, 10, count)
    texts = [" ".join(random.choice(pool, length, replace=False)) for length in lengths]
    tokens = AutoTokenizer.from_pretrained(repository)(
        texts, padding="max_length", truncation=True, max_length=_TOKENS, return_token_type_ids=True
    )
    return {name: np.array(values, np.int64)[:, None] for name, values in tokens.items()}


def feeds_of(samples: Samples) -> list[dict[str, Any]]:
    return [dict(zip(samples, each, strict=True)) for each in zip(*samples.values(), strict=True)]
