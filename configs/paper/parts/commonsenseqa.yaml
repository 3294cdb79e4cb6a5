extends: [table4.yaml, rationales.yaml]
data: commonsenseqa
ood: [strategyqa, socialiqa, winogrande]
