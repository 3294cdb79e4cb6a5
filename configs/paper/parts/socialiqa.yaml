extends: [table4.yaml, rationales.yaml]
data: socialiqa
ood: [strategyqa, commonsenseqa, winogrande]
