"""A retrieval prompt's parts. A language model wrote them, and the places and facts are made up."""

OPENING = "<|im_start|>system\nAnswer from the documents.<|im_end|>\n<|im_start|>user\n"

DOCUMENTS = (
    """The Harrow Point ferry

The ferry between Harrow Point and Gull Island has run since 1931. The present boat, the Marigold,
carries forty cars and two hundred passengers, and makes the crossing in thirty-five minutes. In
summer it leaves the mainland every hour from six in the morning until nine at night. In winter
there are only four crossings a day, and the last boat leaves the island at half past four. An adult
ticket costs seven crowns, children travel for three, and bicycles go free. Island residents can buy
a yearly pass at the harbour office. The service stops whenever the wind is above forty knots, which
happens on about twelve days a year, most of them in January. On those days a red flag flies from
the end of the pier. Lorries must book a day ahead, because the ramp on the island side can take
heavy loads only near high tide. The Marigold goes into dry dock for two weeks each March, and a
smaller boat without a car deck takes her place. Most visitors cross to see the lighthouse and the
observatory, both of which are a short walk from the landing.

""",
    """The Gull Island observatory

The observatory stands on the highest hill of Gull Island, far from the lights of the coast. It was
built in 1958 with money left by a shipping company, and its main telescope has a mirror ninety
centimetres wide. For thirty years its staff measured the brightness of variable stars on glass
plates, and some eleven thousand of those plates are still kept in the cellar. Today the telescope
is mostly used to track asteroids, and it has discovered sixty-two of them. The dome opens to the
public on Friday evenings from September to April. Tours begin at eight and last two hours, so
visitors must stay the night at the hostel, which has eighteen beds. White torches are forbidden on
the hill, and red ones are lent at the gate. The sky is clear on roughly one night in three. When it
is cloudy, the guides show the plate archive and the old clockwork drive. Power comes from a wind
turbine behind the dome, with a bank of batteries for calm weather. The mirror is taken out and
given a new coat of aluminium every five years.

""",
    """The orchards of Wend Valley

Wend Valley lies twenty kilometres inland from Harrow Point, sheltered from the sea by a ridge of
chalk. Its growers keep about nine hundred hectares of apples and pears. The best known variety is
the Copper Russet, a small rough apple that is picked in late October and keeps until May without
cooling. Frost in blossom time is the chief danger, and on cold spring nights the growers spray the
trees with water, since a skin of ice protects the buds. Bees are brought in by lorry each April,
at four hives to the hectare. The growers' cooperative was founded in 1974 and now has eighty-five
members, who share a packing shed and a press. About a third of the crop becomes juice or cider, and
the rest is sent by rail to the capital. The worst harvest on record followed the hailstorm of 1998,
after which most orchards were covered with nets. A fair is held on the first Saturday of November,
with a prize for the heaviest pear. The pressed pulp is sold to dairy farms as winter feed.

""",
    """The Stonebridge library

The public library of Stonebridge occupies a former wool warehouse beside the canal. It moved there
in 2006, after a flood ruined the ground floor of the old building and a fifth of its books. The
collection now holds a hundred and forty thousand volumes on three floors, and nothing is shelved
below the first. Members may borrow twelve books at a time for three weeks, and can renew twice if
nobody is waiting. There are no fines for children. The top floor houses the map room, whose
treasure is a chart of the coast drawn in 1742, which shows Gull Island as two separate rocks. The
map room opens only on Tuesdays and by appointment. The library also lends tools, sewing machines
and a small telescope. A van takes books to the villages of Wend Valley every second Thursday, and
a crate goes to the island by ferry once a month. The building is closed on Mondays. It is heated
by a pump that draws warmth from the canal, and the old wool hoist still hangs over the main stairs.

""",
)

QUESTION = "How long is the crossing, and on what boat?<|im_end|>\n<|im_start|>assistant\n"

FOLLOW_UP = """The crossing takes thirty-five minutes, and the boat is called the Marigold. \
The observatory was built in 1958 and has discovered sixty-two asteroids. The best known apple of \
Wend Valley is the Copper Russet, and the cooperative has eighty-five members. The library \
occupies a former wool warehouse, and its map room opens only on Tuesdays."""
"""An answer that draws on every document, for comparing the logits at more than one token."""
