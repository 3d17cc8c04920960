# The tables and figures of both papers. docs/papers.md describes the variables; the defaults are the papers' protocol.
#   make -f examples/Makefile -j2 table1 DATA=coco/val2017 LABELS=coco/instances_val2017.json

MODEL ?= yolov5s
DATA ?= $(error set DATA to a folder of photos)
LABELS ?=
CONTEXT ?= $(LABELS)
CLASSES ?= bird cat car cow dog laptop motorcycle teddy-bear
GUIDE_DIR ?=
GUIDES ?= 5
VICTIMS ?= 1000
UNSEEN ?= 200
PRESET ?= paper
STEPS ?= 80
PASSES ?= $(STEPS)
METHODS ?= tog caa tfa
INVERSION ?= --layer 2 --layer 4 --layer 6 --layer 9
SEED ?= 0
OUT ?= out/papers/$(basename $(notdir $(MODEL)))

BDD ?= $(error set BDD to a folder of BDD100K frames)
BDD_LABELS ?=
BDD_CONTEXT ?= $(BDD_LABELS)
BDD_MODEL ?= $(MODEL)
BDD_CLASSES ?= bike bus motor person rider truck
BDD_VICTIMS ?= $(VICTIMS)
BDD_UNSEEN ?= $(UNSEEN)

SEGMENTER ?= $(error set SEGMENTER to a YOLACT checkpoint or another person segmenter)
PEOPLE ?= 1000
PARSER ?=
STYLES ?=
STYLE_NET ?=
FASHION_PRESET ?= $(PRESET)
FASHION_STEPS ?=
BASELINE_STEPS ?=
REGIONS ?=
COLORISER ?=
HIDERS ?= noise fgsm bim pgd deepfool tadv colorfool $(if $(COLORISER),cadv)

SELF := $(lastword $(MAKEFILE_LIST))
FIGURES := python $(dir $(SELF))figures.py
TFA := table1 table2 table3 table4 table5 table6 table7 table8 figure5 figure7 figure10
FASHION := methods losses styles jpeg manipulations

.PHONY: all tfa fashion $(TFA) $(FASHION) FORCE
.SECONDARY:
.SECONDEXPANSION:
all: tfa fashion
tfa: $(TFA)
fashion: $(FASHION)
table1 table3 table5 table7 table8 figure10 $(FASHION): %: $(OUT)/%.md
figure5 figure7 figure10 methods jpeg: %: $(OUT)/%.png

# quote TEXT: one shell word.   option NAME,VALUE: nothing if VALUE is empty.   part N: of the stem, split at dots.
quote = '$(subst ','\'',$1)'
option = $(if $2,$1 $(call quote,$2))
part = $(word $1,$(subst ., ,$*))
table = advtools evaluate $(filter %.h5,$^) --markdown $@ --csv $(@:.md=.csv) --json $(@:.md=.json)

# A file that changes only when the variables named do, so that what depends on them is made again.
$(OUT)/%.settings: FORCE
	@mkdir -p $(@D)
	@new=$(call quote,$(foreach name,$($*_variables),$(name)=$($(name)))); [ "$$new" = "$$(cat $@ 2>/dev/null)" ] || printf '%s' "$$new" > $@
sample_variables := MODEL DATA LABELS CLASSES GUIDE_DIR GUIDES VICTIMS UNSEEN SEED
attack_variables := PRESET STEPS PASSES METHODS CONTEXT INVERSION
people_variables := SEGMENTER DATA LABELS PEOPLE PARSER SEED
hide_variables := STYLES STYLE_NET FASHION_PRESET FASHION_STEPS BASELINE_STEPS REGIONS COLORISER HIDERS

# ---- TFA. Files are named CLASS.METHOD.EPS, and METHOD is tog, caa, noise, direct, or tfa-MODE-GUIDE. ----

$(OUT)/lists/done: $(OUT)/sample.settings $(wildcard $(MODEL) $(LABELS))
	advtools sample $(call quote,$(DATA)) -o $(@D) --victims $(VICTIMS) --unseen $(UNSEEN) --seed $(SEED) \
	  $(call option,--model,$(MODEL)) $(call option,--labels,$(LABELS)) \
	  $(if $(and $(GUIDE_DIR),$(filter 1,$(GUIDES))),,--guides $(GUIDES) $(CLASSES:%=--guide %))
	touch $@

own_guide = $(and $(GUIDE_DIR),$(filter 1,$(call part,2)),$(GUIDE_DIR)/$(call part,1).jpg)
$(OUT)/features/%.h5: $(OUT)/lists/done $$(own_guide)
	advtools extract-features $(or $(own_guide),$(<D)/guide-$(call part,1)$(filter-out -1,-$(call part,2)).txt) \
	  $(call option,--model,$(MODEL)) -o $@

$(OUT)/attention/%.h5: $(OUT)/features/$$(call part,1).$$(call part,4).h5
	advtools attention $< --target $(call part,1) --mode $(call part,3) $(call option,--model,$(MODEL)) -o $@

guided = $(if $(filter tfa-%,$(call part,2)),$(OUT)/attention/$(call part,1).$(subst tfa-,tfa.,$(subst -g,.,$(call part,2))).h5)
fabricate = $(OUT)/lists/victims.txt $(call option,--model,$(MODEL)) --eps $(call part,3) --preset $(PRESET) --seed $(SEED) \
  $(if $(guided),--attention $(guided),--target $(call part,1) --method $(call part,2)) \
  $(if $(filter caa,$(call part,2)),$(call option,--labels,$(CONTEXT))) -o $@
$(OUT)/attack/%.h5: $(OUT)/lists/done $(OUT)/attack.settings $$(guided)
	advtools attack $(fabricate) $(call option,--steps,$(STEPS))
$(OUT)/universal/%.h5: $(OUT)/lists/done $(OUT)/attack.settings $$(guided)
	advtools universal $(fabricate) $(call option,--steps,$(PASSES))

# files STAGE,METHODS,EPS
files = $(foreach m,$(patsubst tfa,tfa-dual-g1,$2),$(foreach e,$3,$(CLASSES:%=$(OUT)/$1/%.$m.$e.h5)))
$(OUT)/table1.md: $(call files,attack,$(METHODS),16)
	$(table) $(call option,--model,$(MODEL))
$(OUT)/table3.md: $(call files,universal,$(METHODS),16)
	$(table) $(call option,--model,$(MODEL))
$(OUT)/table5.md: $(call files,universal,$(METHODS),16)
	$(table) $(call option,--model,$(MODEL)) --images $(OUT)/lists/unseen.txt
ABLATION_EPS ?= $(if $(findstring rcnn,$(MODEL)),16,8)
$(OUT)/table7.md: $(call files,attack,$(patsubst %,tfa-%-g1,none class spatial dual),$(ABLATION_EPS))
	$(table) $(call option,--model,$(MODEL))
$(OUT)/table8.md: $(call files,attack,tfa,4 8 12 16 20)
	$(table) $(call option,--model,$(MODEL))
$(OUT)/figure10.md: $(call files,attack,$(patsubst %,tfa-dual-g%,$(shell seq $(GUIDES))),16)
	$(table) $(call option,--model,$(MODEL))
$(OUT)/figure5.png: $(firstword $(call files,attack,tfa,16))
	$(FIGURES) inversion $< $@ $(call option,--model,$(MODEL)) $(INVERSION)
$(OUT)/figure7.png: $(call files,universal,tfa,16)
	$(FIGURES) perturbations $^ $@
$(OUT)/figure10.png $(OUT)/methods.png $(OUT)/jpeg.png: $(OUT)/%.png: $(OUT)/%.md
	$(FIGURES) $(subst figure10,guides,$*) $(<:.md=.json) $@

# Tables 2, 4 and 6 are Tables 1, 3 and 5 on BDD100K. One make builds all that are asked for, as they share files.
BDD_GOALS := $(or $(if $(filter all tfa,$(MAKECMDGOALS)),,$(filter table2 table4 table6,$(MAKECMDGOALS))),table2 table4 table6)
on_bdd = $(OUT)/bdd/$(word $(subst table,,$1),- table1 - table3 - table5)
table2 table4 table6: bdd
	for kind in md csv json; do cp $(call on_bdd,$@).$$kind $(OUT)/$@.$$kind; done
.PHONY: bdd
bdd:
	$(MAKE) -f $(SELF) $(foreach goal,$(BDD_GOALS),$(call on_bdd,$(goal)).md) OUT=$(OUT)/bdd GUIDES=1 \
	  $(foreach name,MODEL LABELS CONTEXT CLASSES VICTIMS UNSEEN,$(name)=$(call quote,$(BDD_$(name)))) DATA=$(call quote,$(BDD))

# ---- FashionAdv ----

$(OUT)/people/victims.txt: $(OUT)/people.settings $(wildcard $(LABELS))
	advtools sample $(call quote,$(DATA)) -o $(@D) --people --victims $(PEOPLE) --unseen 0 --seed $(SEED) \
	  $(or $(call option,--labels,$(LABELS)),$(call option,--model,$(SEGMENTER)))
$(OUT)/people/clothes.h5: $(OUT)/people/victims.txt
	advtools parse-clothes $< $(call option,--parser,$(PARSER)) -o $@
styling = --preset $(FASHION_PRESET) --seed $(SEED) $(call option,--style-net,$(STYLE_NET))
$(OUT)/people/styled-%.h5: $(OUT)/people/clothes.h5 $(OUT)/hide.settings
	advtools select-style $< --strategy $* $(call option,--styles,$(STYLES)) $(styling) -o $@

# Each ablation takes one part away from the preset, or adds one that the tuned preset leaves off.
ABLATIONS := no-texture no-ssim $(if $(filter paper,$(FASHION_PRESET)),no-mask no-tv,with-mask with-tv)
options.fashion-with-mask := --mask-weight 3
options.fashion-with-tv := --tv-weight 1
options.fashion-no-mask := --mask-weight 0
options.fashion-no-texture := --style-weight 0 --content-weight 0
options.fashion-no-ssim := --ssim-weight 0
options.fashion-no-tv := --tv-weight 0
options.fashion-no-jpeg := --without jpeg
options.fashion-no-eot := --transforms none
baseline = --method $* $(if $(filter-out fgsm,$*),$(call option,--steps,$(BASELINE_STEPS))) \
  $(call option,--regions,$(REGIONS)) $(call option,--coloriser,$(COLORISER))
$(OUT)/hide/%.h5: $(OUT)/people/styled-$$(if $$(findstring random,$$*),random,nearest).h5 $$(wildcard $$(SEGMENTER))
	advtools eot-attack $< $(call option,--model,$(SEGMENTER)) $(styling) -o $@ \
	  $(if $(filter fashion%,$*),$(options.$*) $(call option,--steps,$(FASHION_STEPS)),$(baseline))

hidden = $(patsubst %,$(OUT)/hide/%.h5,$1)
scored = $(table) $(call option,--model,$(SEGMENTER)) $(call option,--labels,$(LABELS))
$(OUT)/methods.md: $(call hidden,$(HIDERS) fashion-random fashion)
	$(scored) $(patsubst %,--corrupt jpeg:%,80 40 10)
$(OUT)/losses.md: $(call hidden,fashion $(ABLATIONS:%=fashion-%))
	$(scored)
$(OUT)/styles.md: $(call hidden,fashion fashion-random)
	$(scored)
$(OUT)/jpeg.md: $(call hidden,fashion fashion-no-jpeg)
	$(scored) $(patsubst %,--corrupt jpeg:%,10 20 30 40 50 60 70 80 90 100)
$(OUT)/manipulations.md: $(call hidden,fashion fashion-no-eot)
	$(scored) $(foreach kind,scale blur colour noise,--corrupt $(kind):easy --corrupt $(kind):hard)
