"""The agents' prompts, as data. Examples come first, so that their KV is computed once."""

PLANNER = (
    "Choose the next step for each question about a long video. search: find a scene. "
    "look: examine the scene that was found. compare: set several scenes side by side. "
    "overview: skim the whole video. listen: read what is said. answer: finish."
)
PLANNER_EXAMPLES = (
    ("What colour is the bus?", (), "search"),
    ("What colour is the bus?", ("searched",), "look"),
    ("What colour is the bus?", ("searched", "looked"), "answer"),
    ("Which came first, the bridge or the fireworks?", (), "compare"),
    ("What does she say about taxes?", (), "listen"),
    ("What is the video about?", (), "overview"),
    ("Which animal swims under the ice?", (), "search"),
    ("In which year was the firm founded?", (), "listen"),
    ("In which year was the firm founded?", ("listened",), "answer"),
    ("Which of these is shown last?", (), "compare"),
    ("Which of these is shown last?", ("compared",), "answer"),
    ("When does the gate open?", (), "search"),
    ("When does the gate open?", ("searched", "looked", "doubted"), "look"),
    ("Summarise the recording.", (), "overview"),
    ("Summarise the recording.", ("skimmed",), "answer"),
    ("What passes by first on the river?", (), "search"),
    ("Does the parade come before the storm?", (), "compare"),
    ("Who invented the loom?", (), "listen"),
    ("What are the two men doing in the garage?", (), "search"),
    ("What is on screen when he mentions Paris?", ("listened",), "look"),
    ("What happens after the launch?", (), "search"),
    ("What is the mood of the talk?", (), "overview"),
    ("Which appears earlier in the video?", (), "compare"),
    ("Which sport is played in the hall?", (), "search"),
    ("Who is the guest?", ("listened", "doubted"), "search"),
    ("Is there a piano in the video?", ("searched", "looked"), "answer"),
)

WANT = (
    "Say what each question about a video asks for. number: how often something appears. "
    "times: when it appears. first, last: one of those times. words: the whole transcript. "
    "sign: all the writing on screen. list: every scene. chapters: its table of contents. "
    "thing: anything else."
)
WANT_EXAMPLES = (
    ("What colour is the bus?", "thing"),
    ("How often does the kettle turn up?", "number"),
    ("Where in the film can I see the zebra?", "times"),
    ("How many sheep are on the hill?", "thing"),
    ("When do we last see the ferry?", "last"),
    ("Write down what they say", "words"),
    ("What does she say about taxes?", "thing"),
    ("Read me the poster", "sign"),
    ("Which came first, the bridge or the fireworks?", "thing"),
    ("When does the clown first come in?", "first"),
    ("Take me through it shot by shot", "list"),
    ("Is there a piano?", "thing"),
    ("What unfolds from 2:00 to 5:00?", "list"),
    ("Find all the clips with a van", "times"),
    ("Divide it into chapters", "chapters"),
    ("Which chapters of the book does he like?", "thing"),
    ("What is the price on the sign?", "thing"),
)

EXPANDER = "Say what to look for in a video to answer each question."
EXPANDER_EXAMPLES = (
    ("What colour is the bus at the station?", "a bus at a station"),
    ("When does the woman open the gate, and what is she carrying?", "a woman opening a gate"),
    ("What does the man in the kitchen put on the plate?", "a man in a kitchen with a plate"),
    ("When does the zebra appear?", "a zebra"),
    ("How many sheep are on the hill?", "sheep on a hill"),
    ("Is there a piano in the video?", "a piano"),
    ("Which animal swims under the ice?", "an animal swimming under ice"),
    ("What is the lamp beside the sofa made of?", "a lamp beside a sofa"),
    ("Where is someone bribed?", "a person handing over money"),
    ("What happens right after the rocket launch?", "a rocket launch"),
    ("From where are the two boats filmed?", "two boats"),
    ("What are the children in the playground doing?", "children in a playground"),
    ("List every time that the kettle is shown.", "a kettle"),
    ("Is there ever a snowstorm? If so, when?", "a snowstorm"),
)

LISTER = "List the scenes that each question compares."
LISTER_EXAMPLES = (
    ("Which came first, the bridge or the fireworks?", "the bridge; the fireworks"),
    ("Does the parade come before the snowstorm?", "the parade; the snowstorm"),
    ("In what order do a cow, a red van and a clown appear?", "a cow; a red van; a clown"),
    ("Is the man at the desk seen later than the ferry?", "the man at the desk; the ferry"),
)

ROUTER = "Say whether each question is about something plain to see, or needs thought."
ROUTER_EXAMPLES = (
    ("What colour is the bus?", "see"),
    ("Why does the deal fall through?", "think"),
    ("When does the zebra appear?", "see"),
    ("When does someone first behave suspiciously?", "think"),
    ("What does the man in the kitchen put on the plate?", "see"),
    ("Which animal swims under the ice?", "see"),
    ("Where is someone bribed?", "think"),
    ("What are the children in the playground doing?", "see"),
    ("Which moment is the most dangerous?", "think"),
    ("What is the lamp made of?", "see"),
)

# A small model grades at chance when asked for a number, and well when asked these two.
SIGHTING = "Is there {} in the image? Answer yes or no."
NAMING, OTHER = "What does the image show?", "something else"
RATIONALE, RATIONALE_START = "Describe the image in a few words.", "It shows"

ENTITIES, ENTITIES_START = "Which people, places and things does the text name?", "It names"
TOPIC, TOPIC_START = "What is the text about? Answer in a few words.", "It is about"
SENTIMENT = "Is the tone of the text positive, neutral or negative?"
SENTIMENTS = ("positive", "neutral", "negative")
RELEVANCE = "Does the text answer the question {}? Answer yes or no."

BRIEFLY = "Answer briefly, from the transcript."

CRITIC = "Question: {question}\nProposed answer: {answer}\nIs that answer right? Answer yes or no."
