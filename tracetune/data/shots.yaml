# Worked examples, model-written for this project. A set uses those under its name, or else those
# for its kind of question.
yes/no:
  - question: Could a penguin escape a seal by flying away?
    subject: penguin
    rationale: A penguin is a flightless bird. Flightless birds cannot leave the ground. Thus, a penguin could not escape a seal by flying away.
    answer: "no"
  - question: Would Mozart have recognised a violin?
    subject: Mozart
    rationale: Mozart was a composer. Composers of his time wrote for the violin. Thus, Mozart would have recognised a violin.
    answer: "yes"
  - question: Is the Sahara a good place to grow rice?
    subject: Sahara
    rationale: The Sahara is a desert. Rice needs plenty of water. Thus, the Sahara is not a good place to grow rice.
    answer: "no"
  - question: Would a copper wire carry a current to a lamp?
    subject: copper
    rationale: Copper is a metal. Metals conduct electricity. Thus, a copper wire would carry a current to a lamp.
    answer: "yes"
  - question: Can a dolphin drown?
    subject: dolphin
    rationale: A dolphin is a mammal. Mammals have to breathe air. Thus, a dolphin can drown.
    answer: "yes"
  - question: Did Sherlock Holmes ever pay real taxes?
    subject: Sherlock Holmes
    rationale: Sherlock Holmes is a fictional detective. Fictional people pay no real taxes. Thus, Sherlock Holmes did not pay real taxes.
    answer: "no"

choice:
  - question: Where would you put milk so that it stays fresh?
    subject: milk
    choices: [oven, refrigerator, mailbox, garden, drawer]
    rationale: Milk stays fresh in the cold. Thus, it belongs in a refrigerator.
    answer: B
  - question: What does a carpenter use to drive a nail?
    subject: carpenter
    choices: [spoon, brush, needle, hammer, ladder]
    rationale: A nail goes in when it is struck. Thus, a carpenter uses a hammer.
    answer: D
  - question: How does a runner feel after a long race?
    subject: runner
    choices: [tired, frozen, tall, invisible, rested]
    rationale: A long race uses up energy. Thus, a runner feels tired.
    answer: A
  - question: Where does a wild trout live?
    subject: trout
    choices: [desert, attic, nest, cave, river]
    rationale: A trout is a freshwater fish. Thus, it lives in a river.
    answer: E
  - question: Why do people carry an umbrella?
    subject: umbrella
    choices: [to cook, to read, to stay dry, to sleep, to swim]
    rationale: An umbrella keeps off the rain. Thus, people carry one to stay dry.
    answer: C

open:
  - question: In which country would you climb the Eiffel Tower?
    subject: Eiffel Tower
    rationale: The Eiffel Tower stands in Paris. Paris is in France.
    answer: France
  - question: Which insect makes the sweet food that bears love?
    subject: bears
    rationale: Bears love honey. Honey is made by bees.
    answer: bees
  - question: How many legs do two spiders have?
    subject: spiders
    rationale: A spider has eight legs. Twice eight is sixteen.
    answer: "16"
  - question: In which language did the author of Hamlet write?
    subject: Hamlet
    rationale: Hamlet was written by Shakespeare. Shakespeare wrote in English.
    answer: English

socialiqa:
  - context: Nina stayed late to help Omar finish his report.
    question: How would Omar feel afterwards?
    choices: [grateful, jealous, bored]
    rationale: Nina gave up her evening for Omar. Thus, Omar would feel grateful.
    answer: A
  - context: Leo dropped his sister's vase and it shattered.
    question: What will Leo want to do next?
    choices: [throw a party, go to sleep, say sorry]
    rationale: Leo broke something that was not his. Thus, he will want to say sorry.
    answer: C
  - context: Priya drove her friends to the coast.
    question: What did Priya need to do before this?
    choices: [sell her car, fill the tank, learn to sail]
    rationale: A car needs fuel for a long drive. Thus, Priya needed to fill the tank.
    answer: B
  - context: Tom practised his speech every night for a week.
    question: Why did Tom do this?
    choices: [to annoy the cat, to lose his voice, to speak well]
    rationale: People practise in order to improve. Thus, Tom wanted to speak well.
    answer: C

winogrande:
  - context: Ines lent Clara a coat because _ was shivering.
    question: What does the blank stand for?
    choices: [Ines, Clara]
    rationale: A coat is lent to the one who is cold. Thus, the one shivering was Clara.
    answer: B
  - context: The stone cracked the window because the _ was heavy.
    question: What does the blank stand for?
    choices: [stone, window]
    rationale: A heavy thing cracks what it hits. Thus, the heavy one was the stone.
    answer: A
  - context: Ravi beat Hugo at chess, so _ received the prize.
    question: What does the blank stand for?
    choices: [Ravi, Hugo]
    rationale: A prize goes to the winner. Thus, the one who received it was Ravi.
    answer: A
  - context: The soup overflowed the bowl because the _ was shallow.
    question: What does the blank stand for?
    choices: [soup, bowl]
    rationale: A shallow container holds little. Thus, the shallow one was the bowl.
    answer: B
