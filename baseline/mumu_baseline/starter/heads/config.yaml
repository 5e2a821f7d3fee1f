format_version: 2
base_model: google/owlvit-base-patch32
architecture:
  family: owlvit
  image_size: 768
  size_step: 32
  mean:
  - 0.481455
  - 0.457828
  - 0.408211
  std:
  - 0.26863
  - 0.261303
  - 0.275777
  resample: 3
  feature_width: 768
  tag_width: 256
  tag_pooling: attention
  bgr: false
  pads: false
  chat_template:
  - ''
  - ''
  - <s>
  end_token: </s>
  smooth_positions: false
  grid_layers:
  - vision.vision_model.encoder.layers.2
  - vision.vision_model.encoder.layers.5
  - vision.vision_model.encoder.layers.8
  - vision.vision_model.encoder.layers.11
  grid_widths:
  - 768
  - 768
  - 768
  - 768
  tag_statistics: true
limits:
  detections: 300
  label_characters: 200
  caption_tokens: 30
  caption_characters: 300
tags:
  quality:
  - blur
  - compression_artifacts
  - high_contrast
  - low_contrast
  - low_light
  - motion_blur
  - noise
  - overexposure
  - quality_good
  - underexposure
  scene:
  - airport
  - bathroom
  - beach
  - bedroom
  - bridge
  - classroom
  - coast
  - desert
  - factory
  - farm
  - forest
  - garden
  - highway
  - hotel
  - indoor
  - kitchen
  - lake
  - living_room
  - mountain
  - museum
  - ocean
  - office
  - outdoor
  - park
  - parking_lot
  - restaurant
  - river
  - rooftop
  - shopping_mall
  - snow
  - stadium
  - stage
  - street
  - supermarket
  - train_station
  event:
  - award_ceremony
  - birthday
  - celebration
  - ceremony
  - concert
  - conference
  - cooking
  - exhibition
  - festival
  - graduation
  - marathon
  - parade
  - party
  - performance
  - protest
  - religious_event
  - sports_event
  - wedding
thresholds:
  quality:blur: 0.12
  quality:compression_artifacts: 0.12
  quality:high_contrast: 0.12
  quality:low_contrast: 0.12
  quality:low_light: 0.52
  quality:motion_blur: 0.38
  quality:noise: 0.22
  quality:overexposure: 0.82
  quality:quality_good: 0.64
  quality:underexposure: 0.2
  scene:airport: 0.02
  scene:bathroom: 0.2
  scene:beach: 0.34
  scene:bedroom: 0.08
  scene:bridge: 0.08
  scene:classroom: 0.06
  scene:coast: 0.08
  scene:desert: 0.02
  scene:factory: 0.02
  scene:farm: 0.1
  scene:forest: 0.2
  scene:garden: 0.28
  scene:highway: 0.14
  scene:hotel: 0.12
  scene:indoor: 0.68
  scene:kitchen: 0.22
  scene:lake: 0.12
  scene:living_room: 0.24
  scene:mountain: 0.32
  scene:museum: 0.12
  scene:ocean: 0.28
  scene:office: 0.06
  scene:outdoor: 0.32
  scene:park: 0.52
  scene:parking_lot: 0.08
  scene:restaurant: 0.02
  scene:river: 0.14
  scene:rooftop: 0.12
  scene:shopping_mall: 0.12
  scene:snow: 0.44
  scene:stadium: 0.46
  scene:stage: 0.12
  scene:street: 0.36
  scene:supermarket: 0.02
  scene:train_station: 0.58
  event:award_ceremony: 0.12
  event:birthday: 0.12
  event:celebration: 0.12
  event:ceremony: 0.12
  event:concert: 0.12
  event:conference: 0.12
  event:cooking: 0.18
  event:exhibition: 0.12
  event:festival: 0.12
  event:graduation: 0.12
  event:marathon: 0.12
  event:parade: 0.16
  event:party: 0.12
  event:performance: 0.08
  event:protest: 0.08
  event:religious_event: 0.12
  event:sports_event: 0.12
  event:wedding: 0.12
labelled_tags:
- quality:blur
- quality:compression_artifacts
- quality:high_contrast
- quality:low_contrast
- quality:low_light
- quality:motion_blur
- quality:noise
- quality:overexposure
- quality:quality_good
- quality:underexposure
teacher_tags:
- scene:airport
- scene:bathroom
- scene:beach
- scene:bedroom
- scene:bridge
- scene:classroom
- scene:coast
- scene:desert
- scene:factory
- scene:farm
- scene:forest
- scene:garden
- scene:highway
- scene:hotel
- scene:indoor
- scene:kitchen
- scene:lake
- scene:living_room
- scene:mountain
- scene:museum
- scene:ocean
- scene:office
- scene:outdoor
- scene:park
- scene:parking_lot
- scene:restaurant
- scene:river
- scene:rooftop
- scene:shopping_mall
- scene:snow
- scene:stadium
- scene:stage
- scene:street
- scene:supermarket
- scene:train_station
- event:award_ceremony
- event:birthday
- event:celebration
- event:ceremony
- event:concert
- event:conference
- event:cooking
- event:exhibition
- event:festival
- event:graduation
- event:marathon
- event:parade
- event:party
- event:performance
- event:protest
- event:religious_event
- event:sports_event
- event:wedding
teacher_texts: 63
contradictions:
- - quality:blur
  - quality:quality_good
- - quality:compression_artifacts
  - quality:quality_good
- - quality:high_contrast
  - quality:low_contrast
- - quality:high_contrast
  - quality:quality_good
- - quality:low_contrast
  - quality:quality_good
- - quality:low_light
  - quality:quality_good
- - quality:motion_blur
  - quality:quality_good
- - quality:noise
  - quality:quality_good
- - quality:overexposure
  - quality:quality_good
- - quality:overexposure
  - quality:underexposure
- - quality:quality_good
  - quality:underexposure
- - scene:indoor
  - scene:outdoor
trained_categories:
- name: person
  synonyms:
  - human
  - humans
  - people
  - persons
- name: bicycle
  synonyms:
  - bicycles
  - pushbike
  - pushbikes
- name: car
  synonyms:
  - auto
  - automobile
  - automobiles
  - autos
  - cars
- name: motorcycle
  synonyms:
  - motorbike
  - motorbikes
  - motorcycles
- name: train
  synonyms:
  - railroad train
  - railroad trains
  - trains
- name: truck
  synonyms:
  - lorries
  - lorry
  - trucks
- name: boat
  synonyms:
  - boats
- name: traffic light
  synonyms:
  - stoplight
  - stoplights
  - traffic lights
  - traffic signal
  - traffic signals
- name: fire hydrant
  synonyms:
  - fire hydrants
  - fireplug
  - fireplugs
  - hydrant
  - hydrants
- name: stop sign
  synonyms:
  - stop signs
- name: parking meter
  synonyms:
  - parking meters
- name: bench
  synonyms:
  - benches
- name: bird
  synonyms:
  - birds
- name: horse
  synonyms:
  - horses
- name: sheep
  synonyms: []
- name: bear
  synonyms:
  - bears
- name: zebra
  synonyms:
  - zebras
- name: giraffe
  synonyms:
  - giraffes
- name: backpack
  synonyms:
  - backpacks
  - haversack
  - haversacks
  - knapsack
  - knapsacks
  - packsack
  - packsacks
  - rucksack
  - rucksacks
- name: handbag
  synonyms:
  - handbags
  - purse
  - purses
- name: suitcase
  synonyms:
  - baggage
  - luggage
  - suitcases
- name: frisbee
  synonyms:
  - flying disc
  - flying discs
  - frisbees
- name: skis
  synonyms:
  - ski
- name: sports ball
  synonyms:
  - ball
  - balls
  - sports balls
- name: kite
  synonyms:
  - kites
- name: baseball bat
  synonyms:
  - baseball bats
- name: baseball glove
  synonyms:
  - baseball gloves
  - baseball mitt
  - baseball mitts
- name: surfboard
  synonyms:
  - surfboards
- name: tennis racket
  synonyms:
  - tennis rackets
- name: bottle
  synonyms:
  - bottles
- name: wine glass
  synonyms:
  - wine glasses
  - wineglass
  - wineglasses
- name: fork
  synonyms:
  - forks
- name: spoon
  synonyms:
  - spoons
- name: bowl
  synonyms:
  - bowls
- name: banana
  synonyms:
  - bananas
- name: apple
  synonyms:
  - apples
- name: sandwich
  synonyms:
  - sandwiches
- name: orange
  synonyms:
  - oranges
- name: broccoli
  synonyms: []
- name: carrot
  synonyms:
  - carrots
- name: hot dog
  synonyms:
  - hot dogs
  - hotdog
  - hotdogs
- name: pizza
  synonyms:
  - pizzas
- name: donut
  synonyms:
  - donuts
  - doughnut
  - doughnuts
- name: chair
  synonyms:
  - chairs
- name: potted plant
  synonyms:
  - houseplant
  - houseplants
  - pot plant
  - pot plants
  - potted plants
- name: bed
  synonyms:
  - beds
- name: dining table
  synonyms:
  - dining tables
  - dinner table
  - dinner tables
  - table
  - tables
- name: toilet
  synonyms:
  - toilets
- name: tv
  synonyms:
  - television
  - television set
  - television sets
  - televisions
  - tv monitor
  - tv monitors
  - tv set
  - tv sets
  - tvs
- name: laptop
  synonyms:
  - laptop computer
  - laptop computers
  - laptops
  - notebook computer
  - notebook computers
- name: mouse
  synonyms:
  - mice
- name: remote
  synonyms:
  - remote control
  - remote controller
  - remote controllers
  - remote controls
  - remotes
- name: cell phone
  synonyms:
  - cell phones
  - cellphone
  - cellphones
  - cellular phone
  - cellular phones
  - cellular telephone
  - cellular telephones
  - mobile phone
  - mobile phones
  - phone
  - phones
  - smart phone
  - smart phones
- name: microwave
  synonyms:
  - microwave oven
  - microwave ovens
  - microwaves
- name: oven
  synonyms:
  - ovens
- name: toaster
  synonyms:
  - toasters
- name: refrigerator
  synonyms:
  - fridge
  - fridges
  - refrigerators
- name: book
  synonyms:
  - books
- name: clock
  synonyms:
  - clocks
- name: vase
  synonyms:
  - vases
- name: teddy bear
  synonyms:
  - teddies
  - teddy
  - teddy bears
- name: hair drier
  synonyms:
  - blow dryer
  - blow dryers
  - hair driers
  - hair dryer
  - hair dryers
- name: toothbrush
  synonyms:
  - toothbrushes
box_head:
  width: 128
  embedding_width: 512
  dropout: 0.1
  text_width: 512
  classes:
  - person
  - bicycle
  - car
  - motorcycle
  - train
  - truck
  - boat
  - traffic light
  - fire hydrant
  - stop sign
  - parking meter
  - bench
  - bird
  - horse
  - sheep
  - bear
  - zebra
  - giraffe
  - backpack
  - handbag
  - suitcase
  - frisbee
  - skis
  - sports ball
  - kite
  - baseball bat
  - baseball glove
  - surfboard
  - tennis racket
  - bottle
  - wine glass
  - fork
  - spoon
  - bowl
  - banana
  - apple
  - sandwich
  - orange
  - broccoli
  - carrot
  - hot dog
  - pizza
  - donut
  - chair
  - potted plant
  - bed
  - dining table
  - toilet
  - tv
  - laptop
  - mouse
  - remote
  - cell phone
  - microwave
  - oven
  - toaster
  - refrigerator
  - book
  - clock
  - vase
  - teddy bear
  - hair drier
  - toothbrush
  - aerosol can
  - air conditioner
  - airplane
  - alarm clock
  - alcohol
  - alligator
  - almond
  - ambulance
  - amplifier
  - anklet
  - antenna
  - applesauce
  - apricot
  - apron
  - aquarium
  - arctic
  - armband
  - armchair
  - armoire
  - armor
  - artichoke
  - trash can
  - ashtray
  - asparagus
  - atomizer
  - avocado
  - award
  - awning
  - ax
  - baboon
  - baby buggy
  - basketball backboard
  - bagel
  - bagpipe
  - baguet
  - bait
  - ballet skirt
  - balloon
  - bamboo
  - band aid
  - bandage
  - bandanna
  - banjo
  - banner
  - barbell
  - barge
  - barrel
  - barrette
  - barrow
  - baseball base
  - baseball
  - baseball cap
  - basket
  - basketball
  - bass horn
  - bat
  - bath mat
  - bath towel
  - bathrobe
  - bathtub
  - batter
  - battery
  - beachball
  - bead
  - bean curd
  - beanbag
  - beanie
  - bedpan
  - bedspread
  - cow
  - beef
  - beeper
  - beer bottle
  - beer can
  - beetle
  - bell
  - bell pepper
  - belt
  - belt buckle
  - beret
  - bib
  - bible
  - visor
  - billboard
  - binder
  - binoculars
  - birdfeeder
  - birdbath
  - birdcage
  - birdhouse
  - birthday cake
  - birthday card
  - pirate flag
  - black sheep
  - blackberry
  - blackboard
  - blanket
  - blazer
  - blender
  - blimp
  - blinker
  - blouse
  - blueberry
  - gameboard
  - bob
  - bobbin
  - bobby pin
  - boiled egg
  - bolo tie
  - deadbolt
  - bolt
  - bonnet
  - bookcase
  - booklet
  - bookmark
  - boom microphone
  - boot
  - bottle opener
  - bouquet
  - bow (weapon)
  - bow (decorative ribbons)
  - bow-tie
  - pipe bowl
  - bowler hat
  - bowling ball
  - box
  - boxing glove
  - suspenders
  - bracelet
  - brass plaque
  - brassiere
  - bread-bin
  - bread
  - breechcloth
  - bridal gown
  - briefcase
  - broach
  - broom
  - brownie
  - brussels sprouts
  - bubble gum
  - bucket
  - horse buggy
  - bull
  - bulldog
  - bulldozer
  - bullet train
  - bulletin board
  - bulletproof vest
  - bullhorn
  - bun
  - bunk bed
  - buoy
  - burrito
  - bus
  - business card
  - butter
  - butterfly
  - button
  - cab
  - cabana
  - cabin car
  - cabinet
  - locker
  - cake
  - calculator
  - calendar
  - calf
  - camcorder
  - camel
  - camera
  - camera lens
  - camper
  - can
  - can opener
  - candle
  - candle holder
  - candy bar
  - candy cane
  - walking cane
  - canister
  - canoe
  - cantaloup
  - canteen
  - cap
  - bottle cap
  - cape
  - cappuccino
  - railcar
  - elevator car
  - car battery
  - identity card
  - card
  - cardigan
  - cargo ship
  - carnation
  - horse carriage
  - tote bag
  - cart
  - carton
  - cash register
  - casserole
  - cassette
  - cast
  - cat
  - cauliflower
  - cayenne
  - cd player
  - celery
  - chain mail
  - chaise longue
  - chalice
  - chandelier
  - chap
  - checkbook
  - checkerboard
  - cherry
  - chessboard
  - chicken
  - chickpea
  - chili
  - chime
  - chinaware
  - crisp
  - poker chip
  - chocolate bar
  - chocolate cake
  - chocolate milk
  - chocolate mousse
  - choker
  - chopping board
  - chopstick
  - christmas tree
  - slide
  - cider
  - cigar box
  - cigarette
  - cigarette case
  - cistern
  - clarinet
  - clasp
  - cleansing agent
  - cleat
  - clementine
  - clip
  - clipboard
  - clippers
  - cloak
  - clock tower
  - clothes hamper
  - clothespin
  - clutch bag
  - coaster
  - coat
  - coat hanger
  - coatrack
  - cock
  - cockroach
  - cocoa
  - coconut
  - coffee maker
  - coffee table
  - coffeepot
  - coil
  - coin
  - colander
  - coleslaw
  - coloring material
  - combination lock
  - pacifier
  - comic book
  - compass
  - keyboard
  - condiment
  - cone
  - control
  - convertible
  - sofa bed
  - cooker
  - cookie
  - cooking utensil
  - cooler
  - cork
  - corkboard
  - corkscrew
  - edible corn
  - cornbread
  - cornet
  - cornice
  - cornmeal
  - corset
  - costume
  - cougar
  - coverall
  - cowbell
  - cowboy hat
  - crab
  - crabmeat
  - cracker
  - crape
  - crate
  - crayon
  - cream pitcher
  - crescent roll
  - crib
  - crock pot
  - crossbar
  - crouton
  - crow
  - crowbar
  - crown
  - crucifix
  - cruise ship
  - police cruiser
  - crumb
  - crutch
  - cub
  - cube
  - cucumber
  - cufflink
  - cup
  - trophy cup
  - cupboard
  - cupcake
  - hair curler
  - curling iron
  - curtain
  - cushion
  - cylinder
  - cymbal
  - dagger
  - dalmatian
  - dartboard
  - date
  - deck chair
  - deer
  - dental floss
  - desk
  - detergent
  - diaper
  - diary
  - die
  - dinghy
  - tux
  - dish
  - dish antenna
  - dishrag
  - dishtowel
  - dishwasher
  - dishwasher detergent
  - dispenser
  - diving board
  - dixie cup
  - dog
  - dog collar
  - doll
  - dollar
  - dollhouse
  - dolphin
  - domestic ass
  - doorknob
  - doormat
  - dove
  - dragonfly
  - drawer
  - underdrawers
  - dress
  - dress hat
  - dress suit
  - dresser
  - drill
  - drone
  - dropper
  - drum
  - drumstick
  - duck
  - duckling
  - duct tape
  - duffel bag
  - dumbbell
  - dumpster
  - dustpan
  - eagle
  - earphone
  - earplug
  - earring
  - easel
  - eclair
  - eel
  - egg
  - egg roll
  - egg yolk
  - eggbeater
  - eggplant
  - electric chair
  - elephant
  - elk
  - envelope
  - eraser
  - escargot
  - eyepatch
  - falcon
  - fan
  - faucet
  - fedora
  - ferret
  - ferris wheel
  - ferry
  - fig
  - fighter jet
  - figurine
  - file cabinet
  - file
  - fire alarm
  - fire engine
  - fire extinguisher
  - fire hose
  - fireplace
  - first-aid kit
  - fish
  - fish (food)
  - fishbowl
  - fishing rod
  - flag
  - flagpole
  - flamingo
  - flannel
  - flap
  - flash
  - flashlight
  - fleece
  - flip-flop
  - flipper
  - flower arrangement
  - flute glass
  - foal
  - folding chair
  - food processor
  - football
  - football helmet
  - footstool
  - forklift
  - freight car
  - french toast
  - freshener
  - frog
  - fruit juice
  - frying pan
  - fudge
  - funnel
  - futon
  - gag
  - garbage
  - garbage truck
  - garden hose
  - gargle
  - gargoyle
  - garlic
  - gasmask
  - gazelle
  - gelatin
  - gemstone
  - generator
  - giant panda
  - gift wrap
  - ginger
  - cincture
  - glass
  - globe
  - glove
  - goat
  - goggles
  - goldfish
  - golf club
  - golfcart
  - gondola
  - goose
  - gorilla
  - gourd
  - grape
  - grater
  - gravestone
  - gravy boat
  - green bean
  - green onion
  - griddle
  - grill
  - grits
  - grizzly
  - grocery bag
  - guitar
  - gull
  - gun
  - hairbrush
  - hairnet
  - hairpin
  - halter top
  - ham
  - hamburger
  - hammer
  - hammock
  - hamper
  - hamster
  - hand glass
  - hand towel
  - handcart
  - handcuff
  - handkerchief
  - handle
  - handsaw
  - hardback book
  - harmonium
  - hat
  - hatbox
  - veil
  - headband
  - headboard
  - headlight
  - headscarf
  - headset
  - headstall
  - heart
  - heater
  - helicopter
  - helmet
  - heron
  - highchair
  - hinge
  - hippopotamus
  - hockey stick
  - hog
  - home plate
  - honey
  - fume hood
  - hook
  - hookah
  - hornet
  - hose
  - hot-air balloon
  - hotplate
  - hot sauce
  - hourglass
  - houseboat
  - hummingbird
  - hummus
  - polar bear
  - icecream
  - popsicle
  - ice maker
  - ice pack
  - ice skate
  - igniter
  - inhaler
  - ipod
  - iron
  - ironing board
  - jacket
  - jam
  - jar
  - jean
  - jeep
  - jelly bean
  - jersey
  - jet plane
  - jewel
  - jewelry
  - joystick
  - jumpsuit
  - kayak
  - keg
  - kennel
  - kettle
  - key
  - keycard
  - kilt
  - kimono
  - kitchen sink
  - kitchen table
  - kitten
  - kiwi fruit
  - knee pad
  - knife
  - knitting needle
  - knob
  - knocker
  - koala
  - lab coat
  - ladder
  - ladle
  - ladybug
  - lamb
  - lamb-chop
  - lamp
  - lamppost
  - lampshade
  - lantern
  - lanyard
  - lasagna
  - latch
  - lawn mower
  - leather
  - legging
  - lego
  - legume
  - lemon
  - lemonade
  - lettuce
  - license plate
  - life buoy
  - life jacket
  - lightbulb
  - lightning rod
  - lime
  - limousine
  - lion
  - lip balm
  - liquor
  - lizard
  - log
  - lollipop
  - speaker
  - loveseat
  - machine gun
  - magazine
  - magnet
  - mail slot
  - mailbox
  - mallard
  - mallet
  - mammoth
  - manatee
  - mandarin orange
  - manger
  - manhole
  - map
  - marker
  - martini
  - mascot
  - mashed potato
  - masher
  - mask
  - mast
  - mat
  - matchbox
  - mattress
  - measuring cup
  - measuring stick
  - meatball
  - medicine
  - melon
  - microphone
  - microscope
  - milestone
  - milk
  - milk can
  - milkshake
  - minivan
  - mint candy
  - mirror
  - mitten
  - mixer
  - money
  - monitor computer monitor
  - monkey
  - motor
  - motor scooter
  - motor vehicle
  - mound
  - mousepad
  - muffin
  - mug
  - mushroom
  - music stool
  - musical instrument
  - nailfile
  - napkin
  - neckerchief
  - necklace
  - tie
  - needle
  - nest
  - newspaper
  - newsstand
  - nightshirt
  - nosebag
  - noseband
  - notebook
  - notepad
  - nut
  - nutcracker
  - oar
  - octopus (food)
  - octopus (animal)
  - oil lamp
  - olive oil
  - omelet
  - onion
  - orange juice
  - ostrich
  - ottoman
  - overalls
  - owl
  - packet
  - inkpad
  - pad
  - paddle
  - padlock
  - paintbrush
  - painting
  - pajamas
  - palette
  - pan (for cooking)
  - pan (metal container)
  - pancake
  - pantyhose
  - papaya
  - paper plate
  - paper towel
  - paperback book
  - paperweight
  - parachute
  - parakeet
  - parasail
  - parasol
  - parchment
  - parka
  - parrot
  - passenger car
  - passenger ship
  - passport
  - pastry
  - patty
  - pea
  - peach
  - peanut butter
  - pear
  - peeler
  - wooden leg
  - pegboard
  - pelican
  - pen
  - pencil
  - pencil box
  - pencil sharpener
  - pendulum
  - penguin
  - pennant
  - penny
  - pepper
  - pepper mill
  - perfume
  - persimmon
  - pet
  - pew
  - phonebook
  - phonograph record
  - piano
  - pickle
  - pickup truck
  - pie
  - pigeon
  - piggy bank
  - pillow
  - pin
  - pineapple
  - pinecone
  - ping-pong ball
  - pinwheel
  - tobacco pipe
  - pipe
  - pistol
  - pita
  - pitcher
  - pitchfork
  - place mat
  - plate
  - platter
  - playpen
  - pliers
  - plow
  - plume
  - pocket watch
  - pocketknife
  - poker
  - pole
  - polo shirt
  - poncho
  - pony
  - pool table
  - pop
  - postbox
  - postcard
  - poster
  - pot
  - flowerpot
  - potato
  - potholder
  - pottery
  - pouch
  - power shovel
  - prawn
  - pretzel
  - printer
  - projectile
  - projector
  - propeller
  - prune
  - pudding
  - puffer
  - puffin
  - pug-dog
  - pumpkin
  - puncher
  - puppet
  - puppy
  - quesadilla
  - quiche
  - quilt
  - rabbit
  - race car
  - racket
  - radar
  - radiator
  - radio receiver
  - radish
  - raft
  - rag doll
  - raincoat
  - ram
  - raspberry
  - rat
  - razorblade
  - reamer
  - rearview mirror
  - receipt
  - recliner
  - record player
  - reflector
  - rhinoceros
  - rib
  - rifle
  - ring
  - river boat
  - road map
  - robe
  - rocking chair
  - rodent
  - roller skate
  - rollerblade
  - rolling pin
  - root beer
  - router
  - rubber band
  - runner
  - plastic bag
  - saddle
  - saddle blanket
  - saddlebag
  - safety pin
  - sail
  - salad
  - salad plate
  - salami
  - salmon (fish)
  - salmon (food)
  - salsa
  - saltshaker
  - sandal
  - satchel
  - saucepan
  - saucer
  - sausage
  - sawhorse
  - saxophone
  - scale
  - scarecrow
  - scarf
  - school bus
  - scissors
  - scoreboard
  - scraper
  - screwdriver
  - scrubbing brush
  - sculpture
  - seabird
  - seahorse
  - seaplane
  - seashell
  - sewing machine
  - shaker
  - shampoo
  - shark
  - sharpener
  - sharpie
  - shaver
  - shaving cream
  - shawl
  - shears
  - shepherd dog
  - sherbert
  - shield
  - shirt
  - shoe
  - shopping bag
  - shopping cart
  - short pants
  - shot glass
  - shoulder bag
  - shovel
  - shower head
  - shower cap
  - shower curtain
  - shredder
  - signboard
  - silo
  - sink
  - skateboard
  - skewer
  - ski boot
  - ski parka
  - ski pole
  - skirt
  - skullcap
  - sled
  - sleeping bag
  - sling
  - slipper
  - smoothie
  - snake
  - snowboard
  - snowman
  - snowmobile
  - soap
  - soccer ball
  - sock
  - couch
  - softball
  - solar array
  - sombrero
  - soup
  - soup bowl
  - soupspoon
  - sour cream
  - soya milk
  - space shuttle
  - sparkler
  - spatula
  - spear
  - spectacles
  - spice rack
  - spider
  - crawfish
  - sponge
  - sportswear
  - spotlight
  - squid
  - squirrel
  - stagecoach
  - stapler
  - starfish
  - statue
  - steak
  - steak knife
  - steering wheel
  - stepladder
  - step stool
  - stereo
  - stew
  - stirrer
  - stirrup
  - stool
  - brake light
  - stove
  - strainer
  - strap
  - straw
  - strawberry
  - street sign
  - streetlight
  - string cheese
  - stylus
  - subwoofer
  - sugar bowl
  - sugarcane
  - suit
  - sunflower
  - sunglasses
  - sunhat
  - sushi
  - mop
  - sweat pants
  - sweatband
  - sweater
  - sweatshirt
  - sweet potato
  - swimsuit
  - sword
  - syringe
  - tabasco sauce
  - table-tennis table
  - table lamp
  - tablecloth
  - tachometer
  - taco
  - tag
  - taillight
  - tambourine
  - army tank
  - tank
  - tank top
  - tape
  - tape measure
  - tapestry
  - tarp
  - tartan
  - tassel
  - tea bag
  - teacup
  - teakettle
  - teapot
  - telephone
  - telephone booth
  - telephone pole
  - telephoto lens
  - television camera
  - tennis ball
  - tequila
  - thermometer
  - thermos bottle
  - thermostat
  - thimble
  - thread
  - thumbtack
  - tiara
  - tiger
  - tights
  - timer
  - tinfoil
  - tinsel
  - tissue paper
  - toast
  - toaster oven
  - toilet tissue
  - tomato
  - tongs
  - toolbox
  - toothpaste
  - toothpick
  - cover
  - tortilla
  - tow truck
  - towel
  - towel rack
  - toy
  - tractor
  - dirt bike
  - trailer truck
  - trampoline
  - tray
  - trench coat
  - triangle
  - tricycle
  - tripod
  - trousers
  - truffle
  - trunk
  - vat
  - turban
  - turkey
  - turnip
  - turtle
  - turtleneck
  - typewriter
  - umbrella
  - underwear
  - unicycle
  - urinal
  - urn
  - vacuum cleaner
  - vending machine
  - vent
  - vest
  - videotape
  - vinegar
  - violin
  - vodka
  - volleyball
  - vulture
  - waffle
  - waffle iron
  - wagon
  - wagon wheel
  - walking stick
  - wall clock
  - wall socket
  - wallet
  - walrus
  - wardrobe
  - washbasin
  - automatic washer
  - watch
  - water bottle
  - water cooler
  - water faucet
  - water heater
  - water jug
  - water gun
  - water scooter
  - water ski
  - water tower
  - watering can
  - watermelon
  - weathervane
  - webcam
  - wedding cake
  - wedding ring
  - wet suit
  - wheel
  - wheelchair
  - whipped cream
  - whistle
  - wig
  - wind chime
  - windmill
  - window box
  - windshield wiper
  - windsock
  - wine bottle
  - wine bucket
  - blinder
  - wok
  - wolf
  - wooden spoon
  - wreath
  - wrench
  - wristband
  - wristlet
  - yacht
  - yogurt
  - yoke
  - zucchini
  base_classes: 63
  listed_classes: 0
  only_classes: []
generates_boxes: false
generates_captions: true
validated_box_source: head
predict:
  precision: float32
  batch_size: 8
  sequences_per_batch: 64
  tuned_thresholds: true
  consistent_tags: true
  tag_cues: untrained
  describe_for_cues: false
  boxes: auto
  proposals: 150
  head_nms_iou: 0.6
  detect: true
  box_tokens: 256
  constrained: true
  stop_probability: 0.5
  confidences: true
  nms_iou: 0.7
  flip: false
  ground_caption: true
  categories: []
  only_listed: false
  phrases_per_prompt: 8
  map_labels: true
  caption_tokens: 32
  no_repeat_ngram: 2
  beams: 6
  consensus: true
  agreement_weight: 0.0
